//! The layers that are timed: real models' shapes, in the forms that their checkpoints have.

use lowbit::{Accumulation, ActivationScaling, DType};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::quantize::Granularity;
use lowbit_kernels::layout::Format;

pub struct Model {
    pub name: &'static str,
    /// Whether the fit never sees it, so that it shows how the planner does on models that nobody has timed.
    pub held_out: bool,
    hidden: usize,
    inner: usize,
    kind: Kind,
}

enum Kind {
    /// The widths of the queries, and of the keys.
    Dense { queries: usize, keys: usize },
    /// Only the experts are timed.
    Experts { count: usize, top_k: usize },
}

const fn dense(name: &'static str, held_out: bool, [hidden, inner, queries, keys]: [usize; 4]) -> Model {
    Model { name, held_out, hidden, inner, kind: Kind::Dense { queries, keys } }
}

const fn experts(name: &'static str, held_out: bool, [hidden, inner, count, top_k]: [usize; 4]) -> Model {
    Model { name, held_out, hidden, inner, kind: Kind::Experts { count, top_k } }
}

pub const MODELS: [Model; 13] = [
    dense("Llama-3.2-1B", false, [2048, 8192, 2048, 512]),
    dense("Phi-3-mini", false, [3072, 8192, 3072, 3072]),
    dense("Qwen3-4B", false, [2560, 9728, 4096, 1024]),
    dense("Llama-3.1-8B", false, [4096, 14336, 4096, 1024]),
    dense("Gemma-3-27B", false, [5376, 21504, 4096, 2048]),
    dense("Llama-3.1-70B, one rank of 2", false, [8192, 14336, 4096, 512]),
    experts("Qwen3-30B-A3B", false, [2048, 768, 128, 8]),
    experts("Mixtral-8x7B", false, [4096, 14336, 8, 2]),
    experts("DeepSeek-V3, one rank of 8", false, [7168, 256, 256, 8]),
    dense("Gemma-3-1B", true, [1152, 6912, 1024, 256]),
    dense("Qwen2.5-7B", true, [3584, 18944, 3584, 512]),
    dense("Qwen3-32B", true, [5120, 25600, 8192, 1024]),
    experts("OLMoE-1B-7B", true, [2048, 1024, 64, 8]),
];

/// Batches at, between and just past the tiles' widths. Each layer takes every third one.
const TOKENS: [usize; 24] = [
    1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 80, 100, 128, 160, 200, 256, 384, 520, 768, 1024, 1500, 2048, 3072,
    4096,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Form {
    Int4,
    Fp8,
    /// f16 scales and zero points, as AWQ has.
    Int4Awq,
    Fp8Block,
    Ternary,
    Int4Groups32,
    Fp8Fast,
    Int8,
    Sparse,
    Int4Groups64,
    Int4ActOrder,
    Q4k,
    Q5k,
    Q6k,
    Mxfp4,
    W8a8,
    W4a8,
    Plain,
    Fp8A16,
    Nvfp4,
    /// FP8 with a few tokens of bf16 x, where a prologue leaves the product time to load its first weights.
    Fp8Decode,
}

/// In this order, any few neighbours are unlike one another.
const FORMS: [Form; 9] = {
    use Form::*;
    [Int4, Fp8, Int4Awq, Fp8Block, Ternary, Int4Groups32, Fp8Fast, Int8, Sparse]
};

/// Forms that have no term of their own in the costs. Each dense layer is timed in one of them too.
const BORROWING_FORMS: [Form; 5] = [Form::Mxfp4, Form::W8a8, Form::Plain, Form::W4a8, Form::Q4k];

/// The forms in which each dense layer is timed. They rotate from layer to layer.
const FORMS_OF_A_LAYER: usize = 5;

/// The forms that the decode products take, with the two commonest twice.
const DECODE_FORMS: [Form; 11] = {
    use Form::*;
    [Int4, Q4k, Int4Groups32, Int4Awq, Q6k, Int4ActOrder, Int4, Q4k, Int8, Int4Groups64, Q5k]
};

/// The forms in which each dense layer is timed with a few tokens.
const DECODE_FORMS_OF_A_LAYER: usize = 3;

/// One layer in one form.
pub struct Layer {
    pub model: &'static Model,
    pub name: &'static str,
    pub form: Form,
    /// One token's case, with one expert.
    pub spec: Spec,
    /// The count of experts, and how many each token goes to.
    pub experts: Option<(usize, usize)>,
    pub tokens: Vec<usize>,
    /// Whether a layer that takes bytes gets them ready, and not as bf16.
    pub ready_x: bool,
    /// Whether every other launch waits for the end of the one before, as it does after another library's kernel.
    pub interrupted: bool,
}

impl Form {
    pub fn format(self) -> anyhow::Result<Format> {
        Ok(Case::generate(&self.spec([8, 256]))?.weights[0].format())
    }

    fn spec(self, [n, k]: [usize; 2]) -> Spec {
        let of = |op| Spec::new(op, [1, n, k], Data::Real, 1);
        let mut spec = match self {
            Self::Int4 | Self::Int4Awq | Self::Int4Groups32 | Self::Int4Groups64 | Self::Int4ActOrder => {
                of(Op::Int4)
            }
            Self::Int8 => of(Op::Int8),
            Self::Ternary => of(Op::Ternary),
            Self::Fp8 | Self::Fp8Fast | Self::Fp8Block | Self::Fp8Decode => of(Op::Fp8),
            Self::Sparse => of(Op::Sparse),
            Self::Q4k => of(Op::Q4K),
            Self::Q5k => of(Op::Q5K),
            Self::Q6k => of(Op::Q6K),
            Self::Mxfp4 => of(Op::Mxfp4),
            Self::Nvfp4 => of(Op::Nvfp4),
            Self::Fp8A16 => of(Op::Fp8A16),
            Self::W8a8 => of(Op::W8a8),
            Self::W4a8 => of(Op::W4a8),
            Self::Plain => of(Op::Plain),
        };
        match self {
            Self::Int4Awq => (spec.scale_type, spec.zero_points) = (DType::F16, true),
            Self::Int4Groups32 => spec.group_size = Some(32),
            Self::Int4Groups64 => spec.group_size = Some(64),
            Self::Int4ActOrder => spec.act_order = true,
            Self::Fp8Fast => spec.accumulation = Accumulation::Fast,
            Self::Fp8Block => {
                (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block)
            }
            Self::Int4 | Self::Int8 | Self::Ternary | Self::Fp8 | Self::Sparse => {}
            Self::Q4k | Self::Q5k | Self::Q6k | Self::Fp8Decode => {}
            Self::Mxfp4 | Self::Nvfp4 | Self::Fp8A16 | Self::W8a8 | Self::W4a8 | Self::Plain => {}
        }
        spec
    }
}

impl Model {
    /// Each layer's name and shape, and whether it is gated.
    fn shapes(&self) -> Vec<(&'static str, [usize; 2], bool)> {
        let Self { hidden, inner, .. } = *self;
        let mut shapes = vec![("gate and up", [inner, hidden], true), ("down", [hidden, inner], false)];
        if let Kind::Dense { queries, keys } = self.kind {
            shapes.extend([("qkv", [queries + 2 * keys, hidden], false), ("o", [hidden, queries], false)]);
        }
        shapes
    }
}

pub fn layers() -> Vec<Layer> {
    let mut layers = Vec::new();
    let mut rotation = FORMS.into_iter().cycle();
    for model in &MODELS {
        for (name, shape, gated) in model.shapes() {
            let (forms, experts): (Vec<Form>, _) = match model.kind {
                Kind::Dense { .. } => (rotation.by_ref().take(FORMS_OF_A_LAYER).collect(), None),
                Kind::Experts { count, top_k } => (vec![Form::Fp8, Form::Fp8Block], Some((count, top_k))),
            };
            for form in forms {
                let (mut spec, index) = (form.spec(shape), layers.len());
                spec.gated = gated;
                // A form's next layer starts one further on.
                let tokens = TOKENS.into_iter().skip((index + index / FORMS.len()) % 3).step_by(3).collect();
                layers.push(Layer {
                    model,
                    name,
                    form,
                    spec,
                    experts,
                    tokens,
                    ready_x: index / 2 % 2 == 1,
                    interrupted: false,
                });
            }
        }
    }
    layers.extend(dense_layers(&[Form::Fp8Decode], &[4, 16]));
    let every = dense_layers(&BORROWING_FORMS, &[64, 160, 384, 1024]);
    let forms = BORROWING_FORMS.len();
    layers.extend(
        every
            .into_iter()
            .enumerate()
            .filter(|(at, _)| at % forms == at / forms % forms)
            .map(|(_, layer)| layer),
    );
    layers
}

/// Every dense layer in each of these forms.
pub fn dense_layers(forms: &[Form], tokens: &[usize]) -> Vec<Layer> {
    let mut layers = Vec::new();
    for model in dense_models() {
        for (name, shape, gated) in model.shapes() {
            layers.extend(forms.iter().map(|&form| {
                let mut spec = form.spec(shape);
                spec.gated = gated;
                let (tokens, ready_x) = (tokens.to_vec(), form != Form::Fp8Decode);
                Layer { model, name, form, spec, experts: None, tokens, ready_x, interrupted: false }
            }));
        }
    }
    layers
}

fn dense_models() -> impl Iterator<Item = &'static Model> {
    MODELS.iter().filter(|model| matches!(model.kind, Kind::Dense { .. }))
}

/// The dense layers as a decode step calls them, with a norm where a block has one.
pub fn decode_layers() -> Vec<Layer> {
    let mut layers = Vec::new();
    let mut rotation = DECODE_FORMS.into_iter().cycle();
    for model in dense_models() {
        for (name, shape, gated) in model.shapes() {
            for form in rotation.by_ref().take(DECODE_FORMS_OF_A_LAYER) {
                let mut spec = form.spec(shape);
                (spec.gated, spec.norm) = (gated, gated || name == "qkv");
                let tokens = if layers.len() % 4 == 0 { vec![1, 3, 6] } else { vec![1, 4, 8] };
                layers.push(Layer {
                    model,
                    name,
                    form,
                    spec,
                    experts: None,
                    tokens,
                    ready_x: false,
                    interrupted: true,
                });
            }
        }
    }
    layers
}
