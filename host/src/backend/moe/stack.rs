//! One product's weights for some experts, one after another on a card.

use lowbit_formats::{Weights, pack};
use lowbit_kernels::catalog::Job;
use lowbit_kernels::layout::{Quantizer, Record};
use lowbit_kernels::params::{Packed, RecordForm, ScaleSource, ZERO_COLUMN};

use crate::backend::scaling::XScaling;
use crate::backend::task::Shape;
use crate::backend::weights::{DeviceWeights, whole_vectors};
use crate::error::{Error, Result};
use crate::gpu::{Allocation, Gpu};

/// All that experts must have in common to share a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// That of one expert, less what its record says only of the scales' values.
    shape: Shape,
    /// N, and the packed columns.
    sizes: [u32; 2],
    gathers: bool,
    has_factors: bool,
    scaling: ScaleSource,
}

/// One expert's matrix, or its up and gate together, ready to upload.
pub struct PackedMatrix {
    packed: pack::Packed,
    scaling: ScaleSource,
    /// x's static scale, or the cap on its largest magnitude.
    limit: f32,
}

impl PackedMatrix {
    pub fn new(up: &Weights, gate: Option<&Weights>) -> Result<Self> {
        let packed = pack::pack(std::slice::from_ref(up), gate.map(std::slice::from_ref))?;
        let (scaling, limit) =
            match packed.int8_x.map_or_else(|| XScaling::of(up.activations()), XScaling::of_int8)? {
                XScaling::Token { cap } => (ScaleSource::Token, cap),
                // An `Expert` has turned that into one for each token.
                XScaling::Tensor => (ScaleSource::Token, f32::INFINITY),
                XScaling::Block => (ScaleSource::Block, f32::INFINITY),
                XScaling::Fixed { scale, zero_point: 0 } => (ScaleSource::Fixed, scale),
                XScaling::Fixed { .. } => {
                    return Err(Error::Unsupported(
                        "only the CPU device runs w8a8 experts whose x has a zero point".into(),
                    ));
                }
            };
        Ok(Self { packed, scaling, limit })
    }

    pub fn form(&self) -> Form {
        let packed = &self.packed;
        let record = Record { exact_in_bf16: true, uniform_scales: true, ..packed.record };
        Form {
            shape: Shape { record, ..Shape::of(packed) },
            sizes: [packed.n, packed.k],
            gathers: packed.gather.is_some(),
            has_factors: packed.act_scale.is_some(),
            scaling: self.scaling,
        }
    }
}

/// A stack that is being filled.
pub struct Filling {
    form: Form,
    /// The whole stack's, so far.
    shape: Shape,
    /// Codes, records, channels, columns and factors.
    arrays: Vec<Allocation>,
    limits: Vec<f32>,
    largest_factor: f32,
}

impl Filling {
    pub fn new(form: Form, experts: u32) -> Self {
        let largest_factor = if form.has_factors { 0.0 } else { 1.0 };
        Self {
            form,
            shape: Shape { experts, ..form.shape },
            arrays: Vec::new(),
            limits: Vec::new(),
            largest_factor,
        }
    }

    /// Uploads the next expert, which has the stack's form.
    pub fn push(&mut self, gpu: &Gpu, PackedMatrix { packed, limit, .. }: &PackedMatrix) -> Result<()> {
        let columns = whole_vectors(packed.gather.as_deref(), ZERO_COLUMN);
        let factors = whole_vectors(packed.act_scale.as_deref(), 0.0);
        let parts: [&[u8]; 5] = [
            &packed.codes,
            &packed.records,
            packed.channel_bytes(),
            bytemuck::cast_slice(&columns),
            bytemuck::cast_slice(&factors),
        ];
        if self.arrays.is_empty() {
            let arrays = parts.iter().map(|part| gpu.allocate(part.len() * self.shape.experts as usize));
            self.arrays = arrays.collect::<Result<_>>()?;
        }
        for (array, part) in self.arrays.iter().zip(parts) {
            array.write(self.limits.len() * part.len(), part)?;
        }
        self.limits.push(*limit);
        self.largest_factor = factors.iter().fold(self.largest_factor, |most, factor| factor.abs().max(most));
        self.shape.record.exact_in_bf16 &= packed.record.exact_in_bf16;
        self.shape.record.uniform_scales &= packed.record.uniform_scales;
        Ok(())
    }

    /// Every expert has been pushed.
    pub fn finish(self, gpu: &Gpu) -> Result<Stack> {
        let mut arrays = self.arrays.into_iter();
        let mut next = || arrays.next().map_or_else(|| gpu.allocate(0), Allocation::into_immutable);
        let weights = DeviceWeights::over(gpu, self.shape, self.form.sizes, [next()?, next()?, next()?])?;
        let has_tables = self.form.gathers || self.form.has_factors;
        let limit = self.limits[0];
        let common_scaling = match self.form.scaling {
            ScaleSource::Token | ScaleSource::Stored => XScaling::Token { cap: limit },
            ScaleSource::Block => XScaling::Block,
            ScaleSource::Fixed => XScaling::Fixed { scale: limit, zero_point: 0 },
        };
        let is_common = !has_tables && self.limits.iter().all(|&other| other == limit);
        Ok(Stack {
            weights,
            columns: next()?,
            factors: next()?,
            limits: gpu.upload_immutable(&self.limits)?,
            scaling: self.form.scaling,
            largest_factor: self.largest_factor,
            common_scaling: is_common.then_some(common_scaling),
        })
    }
}

pub struct Stack {
    /// They take x with the packed columns.
    pub weights: DeviceWeights,
    /// The tables of `ReadyParams`.
    pub columns: Allocation,
    pub factors: Allocation,
    pub limits: Allocation,
    pub scaling: ScaleSource,
    /// Of any expert's `act_scale`, or 1.
    pub largest_factor: f32,
    /// How any quantiser scales x, if every expert makes the same row from a token.
    pub common_scaling: Option<XScaling>,
}

impl Stack {
    pub fn bytes(&self) -> usize {
        self.weights.bytes() + self.columns.bytes() + self.factors.bytes() + self.limits.bytes()
    }

    /// The kernel that gives each visit its row.
    pub fn ready_job(&self) -> Job {
        match self.weights.shape.format.x.quantizer() {
            None | Some(Quantizer::Int8 | Quantizer::E4m3) => Job::Ready,
            Some(Quantizer::AffineInt8) => Job::ReadyAffine,
        }
    }

    /// Whether its product can read 16-bit rows as they are.
    pub fn takes_halves_as_they_are(&self) -> bool {
        self.weights.shape.format.x.quantizer().is_none() && self.columns.bytes() + self.factors.bytes() == 0
    }

    /// Whether all that its rows need is to be quantised to e4m3 by blocks, which some products do themselves.
    pub fn quantizes_by_blocks(&self) -> bool {
        self.weights.shape.format.x.quantizer() == Some(Quantizer::E4m3)
            && self.common_scaling == Some(XScaling::Block)
    }

    /// As the experts' own product takes it, which needs no record to stand in for none.
    pub fn packed(&self) -> Packed {
        let packed = self.weights.packed();
        if packed.groups == 0 { Packed { record: RecordForm::default(), ..packed } } else { packed }
    }
}
