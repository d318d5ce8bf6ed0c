//! One layer: its header, its format's own fields, and its bias.

use serde::{Deserialize, Serialize};

use super::{LAYER_TAG, Reader, Writer, damaged};
use crate::{
    A8Input, A8Weights, ActivationScaling, Codes, Fp4Scales, Fp4Weights, Fp8A16Weights, Fp8Scales,
    Fp8Weights, Groups, Int8Scaling, IntWeights, KQuantWeights, PlainValues, PlainWeights, Result,
    SparseWeights, TernaryWeights, Weights, bf16, f16,
};

#[derive(Serialize, Deserialize)]
struct Header {
    shape: [usize; 2],
    kind: Kind,
}

/// These names, and those of the enums below, are in saved files.
#[derive(Serialize, Deserialize)]
enum Kind {
    F16,
    Bf16,
    F32,
    Int,
    Ternary,
    Fp8,
    /// With its zeros written out, so that no position needs checking.
    Sparse,
    Mxfp4 {
        for_4_bit_x: bool,
    },
    Nvfp4 {
        for_4_bit_x: bool,
    },
    A8(#[serde(with = "SavedA8Input")] A8Input),
    Fp8A16,
    KQuant {
        bits: u32,
    },
}

#[derive(Serialize, Deserialize)]
enum SavedGroups {
    PerChannel,
    Size(usize),
    Indexed(usize),
}

#[derive(Serialize, Deserialize)]
struct Fp8Settings {
    scales: SavedFp8Scales,
    #[serde(with = "SavedScaling")]
    x: ActivationScaling,
}

#[derive(Serialize, Deserialize)]
enum SavedFp8Scales {
    Tensor,
    Channel,
    Block,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ActivationScaling")]
enum SavedScaling {
    Tensor,
    Token,
    Block,
    Static(f32),
    CappedToken(f32),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Int8Scaling")]
enum SavedInt8Scaling {
    Token,
    AsymmetricToken,
    Static { scale: f32, zero_point: i8 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "A8Input")]
enum SavedA8Input {
    Int8(#[serde(with = "SavedInt8Scaling")] Int8Scaling),
    E4m3(#[serde(with = "SavedScaling")] ActivationScaling),
}

impl Weights {
    /// The codes, scales, bias and settings, which [`Weights::from_bytes`] turns into equal weights.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut writer = Writer(LAYER_TAG.to_vec());
        writer.layer(self).map(|()| writer.0)
    }

    /// Reads what [`Weights::to_bytes`] gave. The bytes need no alignment.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Reader::whole(bytes, LAYER_TAG, Reader::layer)
    }
}

impl Writer {
    pub(super) fn layer(&mut self, weights: &Weights) -> Result<()> {
        let mut begin = |kind| self.settings(&Header { shape: weights.shape(), kind });
        match weights {
            Weights::Plain(plain) => {
                begin(match plain.values() {
                    PlainValues::F16(_) => Kind::F16,
                    PlainValues::Bf16(_) => Kind::Bf16,
                    PlainValues::F32(_) => Kind::F32,
                })?;
                self.array(plain.values().as_bytes())?;
            }
            Weights::Int(integers) => {
                begin(Kind::Int)?;
                self.integers(integers)?;
            }
            Weights::Ternary(ternary) => {
                begin(Kind::Ternary)?;
                self.array(ternary.codes().as_bytes())?;
                self.array(ternary.scales())?;
            }
            Weights::Fp8(dense) => {
                begin(Kind::Fp8)?;
                self.fp8(dense)?;
            }
            Weights::Sparse(sparse) => {
                begin(Kind::Sparse)?;
                self.fp8(&sparse.try_to_dense()?)?;
            }
            Weights::Fp4(fp4) => {
                let for_4_bit_x = fp4.made_for_4_bit_x();
                match fp4.scales() {
                    Fp4Scales::Mx(exponents) => {
                        begin(Kind::Mxfp4 { for_4_bit_x })?;
                        self.array(exponents)?;
                    }
                    Fp4Scales::Nv { blocks, channels } => {
                        begin(Kind::Nvfp4 { for_4_bit_x })?;
                        self.array(blocks)?;
                        self.array(channels)?;
                    }
                }
                self.array(fp4.codes().as_bytes())?;
            }
            Weights::A8(a8) => {
                begin(Kind::A8(a8.input()))?;
                self.integers(a8.integers())?;
            }
            Weights::Fp8A16(a16) => {
                begin(Kind::Fp8A16)?;
                self.fp8(&a16.matrix)?;
            }
            Weights::KQuant(k_quant) => {
                begin(Kind::KQuant { bits: k_quant.bits() })?;
                self.array(k_quant.low.as_bytes())?;
                k_quant.high.iter().try_for_each(|high| self.array(high.as_bytes()))?;
                self.array(k_quant.scales())?;
            }
        }
        self.optional(weights.bias())
    }

    fn integers(&mut self, weights: &IntWeights) -> Result<()> {
        let (groups, index) = match weights.groups() {
            Groups::PerChannel => (SavedGroups::PerChannel, None),
            Groups::Size(size) => (SavedGroups::Size(*size), None),
            Groups::Indexed { count, index } => (SavedGroups::Indexed(*count), Some(index)),
        };
        self.settings(&(weights.bits(), groups))?;
        index.map_or(Ok(()), |index| self.array(index))?;
        self.array(weights.codes().as_bytes())?;
        self.array(weights.scales())?;
        self.optional(weights.zero_points())?;
        self.optional(weights.zeros())?;
        self.optional(weights.act_scale())
    }

    fn fp8(&mut self, weights: &Fp8Weights) -> Result<()> {
        let (scales, values) = match weights.scales() {
            Fp8Scales::Tensor(scale) => (SavedFp8Scales::Tensor, std::slice::from_ref(scale)),
            Fp8Scales::Channel(values) => (SavedFp8Scales::Channel, &values[..]),
            Fp8Scales::Block(values) => (SavedFp8Scales::Block, &values[..]),
        };
        self.settings(&Fp8Settings { scales, x: weights.activations() })?;
        self.array(values)?;
        self.array(weights.values())
    }
}

impl Reader<'_> {
    pub(super) fn layer(&mut self) -> Result<Weights> {
        let Header { shape, kind } = self.settings()?;
        let weights: Weights = match kind {
            Kind::F16 => PlainWeights::new(shape, self.array::<f16>()?)?.into(),
            Kind::Bf16 => PlainWeights::new(shape, self.array::<bf16>()?)?.into(),
            Kind::F32 => PlainWeights::new(shape, self.array::<f32>()?)?.into(),
            Kind::Int => self.integers(shape)?.into(),
            Kind::Ternary => TernaryWeights::per_channel(self.codes(2, shape)?, self.array()?)?.into(),
            Kind::Fp8 => self.fp8(shape)?.into(),
            Kind::Sparse => SparseWeights::from_dense(&self.fp8(shape)?)?.into(),
            Kind::Mxfp4 { for_4_bit_x } => {
                let scales = Fp4Scales::Mx(self.array()?);
                self.fp4(shape, scales, for_4_bit_x)?.into()
            }
            Kind::Nvfp4 { for_4_bit_x } => {
                let scales = Fp4Scales::Nv { blocks: self.array()?, channels: self.array()? };
                self.fp4(shape, scales, for_4_bit_x)?.into()
            }
            Kind::A8(input) => A8Weights::new(self.integers(shape)?, input)?.into(),
            Kind::Fp8A16 => Fp8A16Weights::new(self.fp8(shape)?).into(),
            Kind::KQuant { bits } => self.k_quant(bits, shape)?.into(),
        };
        self.optional()?.into_iter().try_fold(weights, Weights::with_bias)
    }

    fn codes(&mut self, bits: u32, shape: [usize; 2]) -> Result<Codes> {
        Codes::from_bytes(bits, shape, self.array()?)
    }

    fn integers(&mut self, shape: [usize; 2]) -> Result<IntWeights> {
        let (bits, groups) = self.settings()?;
        let groups = match groups {
            SavedGroups::PerChannel => Groups::PerChannel,
            SavedGroups::Size(size) => Groups::Size(size),
            SavedGroups::Indexed(count) => Groups::Indexed { count, index: self.array()? },
        };
        let weights = IntWeights::new(self.codes(bits, shape)?, groups, self.array()?)?;
        let weights = self.optional()?.into_iter().try_fold(weights, IntWeights::with_zero_points)?;
        let weights = self.optional()?.into_iter().try_fold(weights, IntWeights::with_zeros)?;
        self.optional()?.into_iter().try_fold(weights, IntWeights::with_act_scale)
    }

    fn fp8(&mut self, shape: [usize; 2]) -> Result<Fp8Weights> {
        let Fp8Settings { scales, x } = self.settings()?;
        let values = self.array()?;
        let scales = match (scales, &values[..]) {
            (SavedFp8Scales::Tensor, &[scale]) => Fp8Scales::Tensor(scale),
            (SavedFp8Scales::Tensor, _) => return Err(damaged("a tensor's scale is not one number")),
            (SavedFp8Scales::Channel, _) => Fp8Scales::Channel(values),
            (SavedFp8Scales::Block, _) => Fp8Scales::Block(values),
        };
        Fp8Weights::new(shape, self.array()?, scales)?.with_activations(x)
    }

    fn k_quant(&mut self, bits: u32, shape: [usize; 2]) -> Result<KQuantWeights> {
        let (low, high) = (self.codes(4, shape)?, (bits > 4).then(|| self.codes(2, shape)).transpose()?);
        let fill = |row: usize, codes: &mut [u8]| {
            low.unpack_row(row, codes);
            let Some(high) = &high else { return };
            codes.iter_mut().enumerate().for_each(|(column, code)| *code |= high.get(row, column) << 4);
        };
        KQuantWeights::from_rows(bits, shape, fill, self.array()?)
    }

    fn fp4(&mut self, shape: [usize; 2], scales: Fp4Scales, made_for_4_bit_x: bool) -> Result<Fp4Weights> {
        Ok(Fp4Weights { made_for_4_bit_x, ..Fp4Weights::new(self.codes(4, shape)?, scales)? })
    }
}
