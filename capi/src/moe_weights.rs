//! The logical weights of an expert block, from host memory or a checkpoint.

use std::ffi::c_char;
use std::ops::Range;
use std::sync::Arc;

use lowbit::formats::limits::MAX_EXPERTS;
use lowbit::formats::moe::{Expert, Gating, Router, Selection, SharedExpert};
use lowbit::{Checkpoint, Error, MoeWeights, PlainWeights, Result, Scheme, Weights};

use crate::layer::activation;
use crate::pointer::{answer_sized, array, borrow, create, destroy, optional, sized, text};
use crate::status::{LowbitStatus, unknown};
use crate::weights::LowbitWeights;

/// Scores are the softmax over all experts.
pub const LOWBIT_SCORING_SOFTMAX: u32 = 1;
/// Each score is the sigmoid of its logit.
pub const LOWBIT_SCORING_SIGMOID: u32 = 2;

/// `up * activation(gate)`
pub const LOWBIT_GATING_ACTIVATED: u32 = 0;
/// gpt-oss's `(clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`, with `g = min(gate, limit)`.
pub const LOWBIT_GATING_CLAMPED: u32 = 1;

/// A mixture of experts, or one rank's part of it, on the host: E experts of hidden size H and inner width I.
pub struct LowbitMoeWeights {
    /// It may borrow `model`, so it is dropped first, and is lent only by `block`.
    block: MoeWeights<'static>,
    model: Option<Arc<Checkpoint>>,
}

impl LowbitMoeWeights {
    pub(crate) fn in_memory(block: MoeWeights<'static>) -> Self {
        Self { block, model: None }
    }

    /// The whole block, or only these experts.
    pub(crate) fn open(model: &Arc<Checkpoint>, name: &str, ids: Option<Range<usize>>) -> Result<Self> {
        if let Some(saved) = model.saved_moe(name) {
            return Ok(Self::in_memory(
                ids.into_iter().try_fold(saved?, |block, ids| block.slice_experts(ids))?,
            ));
        }
        // SAFETY: the block's borrow of the model holds, since an `Arc` never moves it, each handle with the block or
        // one made from it has a share of the model, and `block` lends for no longer than that.
        let borrowed = unsafe { &*Arc::as_ptr(model) };
        let block = match ids {
            Some(ids) => borrowed.moe_experts(name, ids)?,
            None => borrowed.moe(name)?,
        };
        Ok(Self { block, model: Some(Arc::clone(model)) })
    }

    pub(crate) fn quantized(&self, scheme: Scheme, group_size: Option<usize>) -> Result<Self> {
        Ok(self.part(self.block.quantized(scheme, group_size)?))
    }

    pub(crate) fn block(&self) -> &MoeWeights<'_> {
        &self.block
    }

    fn part(&self, block: MoeWeights<'static>) -> Self {
        Self { block, model: self.model.clone() }
    }
}

/// Chooses each token's `top_k` best experts, whose scores become their weights. Of two that tie, the lower id wins.
#[repr(C)]
pub struct LowbitRouter {
    /// `sizeof(LowbitRouter)`.
    pub size: usize,
    /// `[E, H]` and not quantised, with any bias. They give the logits.
    pub weights: *const LowbitWeights,
    /// The experts of each token.
    pub top_k: usize,
    /// `LOWBIT_SCORING_*`.
    pub scoring: u32,
    /// Multiplies the weights, last. It is usually 1.
    pub scale: f32,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// For sigmoids: `[E]` on the host, added to the scores for ranking but not for weighing; or null.
    pub correction: *const f32,
    /// For sigmoids: the equal runs that the experts are cut into, or 0. Each ranks by the sum of its best two.
    pub groups: usize,
    /// Experts come from this many of the best groups. 0 keeps all.
    pub kept_groups: usize,
}

/// What a block is made of. Each expert's layers may have their own formats, scales and biases.
#[repr(C)]
pub struct LowbitMoeParts {
    /// `sizeof(LowbitMoeParts)`.
    pub size: usize,
    /// E.
    pub experts: usize,
    /// E of `[I, H]`.
    pub gates: *const *const LowbitWeights,
    /// E of `[I, H]`.
    pub ups: *const *const LowbitWeights,
    /// E of `[H, I]`.
    pub downs: *const *const LowbitWeights,
    /// Or null, and then each launch must bring its ids and weights.
    pub router: *const LowbitRouter,
    /// The gate of an expert of any inner width that every token takes. Without one, all `shared_*` are null.
    pub shared_gate: *const LowbitWeights,
    /// Its up.
    pub shared_up: *const LowbitWeights,
    /// Its down.
    pub shared_down: *const LowbitWeights,
    /// `[1, H]` and not quantised: the sigmoid of its product with x weighs that expert. Or null, for a weight of 1.
    pub shared_weighting: *const LowbitWeights,
    /// `LOWBIT_GATING_*`: how every expert joins gate and up.
    pub gating: u32,
    /// For `LOWBIT_GATING_ACTIVATED`: `LOWBIT_ACTIVATION_*`. The default is SiLU.
    pub activation: u32,
    /// For `LOWBIT_GATING_CLAMPED`. gpt-oss has 7.
    pub limit: f32,
    /// For `LOWBIT_GATING_CLAMPED`. gpt-oss has 1.702.
    pub alpha: f32,
}

/// The sizes of a block's weights.
#[repr(C)]
pub struct LowbitMoeWeightsSizes {
    /// `sizeof(LowbitMoeWeightsSizes)`, which the caller sets.
    pub size: usize,
    /// E, the experts that ids number. A part may hold fewer.
    pub experts: usize,
    /// H.
    pub hidden: usize,
    /// I, or that of a slice.
    pub width: usize,
}

/// A copy of weights that must not be quantised.
unsafe fn unquantised(name: &str, weights: *const LowbitWeights) -> Result<PlainWeights> {
    // SAFETY: the crate's rule.
    match unsafe { borrow(name, weights) }?.0.try_clone()? {
        Weights::Plain(plain) => Ok(plain),
        other => {
            Err(Error::Invalid(format!("`{name}` is {}, but must not be quantised", other.format_name())))
        }
    }
}

/// A copy of gate, up and down, each with its name for errors.
unsafe fn expert(layers: [(&str, *const LowbitWeights); 3]) -> Result<Expert> {
    // SAFETY: the crate's rule.
    let [gate, up, down] = layers.map(|(name, weights)| unsafe { borrow(name, weights) });
    Ok(Expert::new(gate?.0.try_clone()?, up?.0.try_clone()?, down?.0.try_clone()?)?)
}

impl LowbitRouter {
    unsafe fn router(&self) -> Result<Router> {
        let mut selection = match self.scoring {
            LOWBIT_SCORING_SOFTMAX => Selection::softmax(self.top_k, self.normalize),
            LOWBIT_SCORING_SIGMOID => Selection::sigmoid(self.top_k, self.normalize),
            other => return Err(unknown("LOWBIT_SCORING", other)),
        };
        // SAFETY: the crate's rule.
        let weights = unsafe { unquantised("router->weights", self.weights) }?;
        // SAFETY: the crate's rule.
        selection.correction =
            unsafe { optional("router->correction", self.correction, weights.shape()[0]) }?;
        selection.scale = self.scale;
        selection.groups = self.groups.max(1);
        selection.kept_groups = if self.kept_groups == 0 { selection.groups } else { self.kept_groups };
        Ok(Router::new(weights, selection)?)
    }
}

impl LowbitMoeParts {
    unsafe fn block(&self) -> Result<MoeWeights<'static>> {
        // SAFETY: the crate's rule.
        unsafe {
            let mut block = MoeWeights::new(self.routed()?)?.with_gating(self.gating()?)?;
            if !self.router.is_null() {
                block = block.with_router(sized("router", self.router)?.router()?)?;
            }
            Ok(self.shared()?.into_iter().try_fold(block, MoeWeights::with_shared)?)
        }
    }

    unsafe fn routed(&self) -> Result<Vec<Expert>> {
        let count = self.experts;
        if !(1..=MAX_EXPERTS).contains(&count) {
            return Err(Error::Invalid(format!(
                "there are {count} experts, but must be from 1 to {MAX_EXPERTS}"
            )));
        }
        // SAFETY: the crate's rule.
        unsafe {
            let gates = array("gates", self.gates, count)?;
            let ups = array("ups", self.ups, count)?;
            let downs = array("downs", self.downs, count)?;
            let one = |id: usize| {
                let [gate, up, down] = ["gates", "ups", "downs"].map(|name| format!("{name}[{id}]"));
                expert([(&gate, gates[id]), (&up, ups[id]), (&down, downs[id])])
            };
            (0..count).map(one).collect()
        }
    }

    unsafe fn shared(&self) -> Result<Option<SharedExpert>> {
        let layers = [
            ("shared_gate", self.shared_gate),
            ("shared_up", self.shared_up),
            ("shared_down", self.shared_down),
        ];
        if self.shared_weighting.is_null() && layers.iter().all(|(_, weights)| weights.is_null()) {
            return Ok(None);
        }
        // SAFETY: the crate's rule.
        unsafe {
            Ok(Some(match self.shared_weighting.is_null() {
                true => SharedExpert::new(expert(layers)?),
                false => SharedExpert::gated(
                    expert(layers)?,
                    unquantised("shared_weighting", self.shared_weighting)?,
                )?,
            }))
        }
    }

    fn gating(&self) -> Result<Gating> {
        let Self { limit, alpha, .. } = *self;
        match (self.gating, activation(self.activation)?) {
            (LOWBIT_GATING_ACTIVATED, _) if limit != 0.0 || alpha != 0.0 => {
                Err(Error::Invalid("only the clamped gating takes a limit and an alpha".into()))
            }
            (LOWBIT_GATING_ACTIVATED, activation) => Ok(activation.map_or(Gating::SWIGLU, Gating::Activated)),
            (LOWBIT_GATING_CLAMPED, None) => Ok(Gating::Clamped { limit, alpha }),
            (LOWBIT_GATING_CLAMPED, Some(_)) => {
                Err(Error::Invalid("the clamped gating takes no activation".into()))
            }
            (other, _) => Err(unknown("LOWBIT_GATING", other)),
        }
    }
}

/// Makes a block's weights from copies of its parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_new(
    parts: *const LowbitMoeParts,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitMoeWeights::in_memory(sized("parts", parts)?.block()?))) }
}

/// Opens the expert block `name` of a Hugging Face model folder, with the routing that its `config.json` gives.
/// Experts stay in the files until `lowbit_moe_new` reads them, so those must not change while the handle or a slice of
/// it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_load(
    path: *const c_char,
    name: *const c_char,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            LowbitMoeWeights::open(
                &Arc::new(Checkpoint::open(text("path", path)?)?),
                text("name", name)?,
                None,
            )
        })
    }
}

/// Makes the part that holds the experts from `start` to before `end`. They keep their ids, and a choice of another adds
/// nothing. The part with the first expert has the shared one, so the parts' outputs add up to the whole's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_slice_experts(
    weights: *const LowbitMoeWeights,
    start: usize,
    end: usize,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let whole = borrow("weights", weights)?;
            Ok(whole.part(whole.block.slice_experts(start..end)?))
        })
    }
}

/// Makes the part that holds the columns from `start` to before `end` of every expert's inner width, and the same share
/// of the shared expert's. The parts' outputs add up to the whole's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_slice_width(
    weights: *const LowbitMoeWeights,
    start: usize,
    end: usize,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let whole = borrow("weights", weights)?;
            Ok(whole.part(whole.block.slice_width(start..end)?))
        })
    }
}

/// Gives the sizes of a block's weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_sizes(
    weights: *const LowbitMoeWeights,
    out: *mut LowbitMoeWeightsSizes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let block = borrow("weights", weights)?.block();
            let (experts, hidden, width) = (block.expert_count(), block.hidden_size(), block.width());
            Ok(LowbitMoeWeightsSizes { size, experts, hidden, width })
        })
    }
}

/// Frees the weights. Slices and blocks that were made from them stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_free(weights: *mut LowbitMoeWeights) {
    // SAFETY: the crate's rule.
    unsafe { destroy(weights) }
}
