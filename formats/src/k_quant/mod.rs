//! GGUF's Q4_K, Q5_K and Q6_K, whose scales are small multiples of an f16.

mod decode;
mod pack;
mod reshape;

use half::f16;
use lowbit_kernels::catalog::formats;
use lowbit_kernels::layout::KQuant;

use crate::error::check_length;
use crate::format::{ActivationScaling, Codes, Description, Groups, Pack, WeightFormat};
use crate::{Error, IntWeights, Result, buffer};

/// The columns that one [`KScales`] serves. A GGUF block is four such spans, with the same d and m.
pub const K_SPAN: usize = KQuant::RECORD_COLUMNS as usize;

/// Those of 4, 5 and 6 bits.
const KINDS: [KQuant; 3] = [KQuant::Q4, KQuant::Q5, KQuant::Q6];

/// The scales of [`K_SPAN`] columns of a row.
#[derive(Debug, Clone, Copy, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[non_exhaustive]
pub struct KScales {
    /// The unit of the scales.
    pub d: f16,
    /// The unit of the minimums. Q6_K has none.
    pub m: f16,
    /// In Q6_K, the s of each 16 columns. In the others, the s of each 32 and then their t, all from 0 to 63.
    pub multiples: [i8; 4],
}

impl KScales {
    /// Takes each field.
    pub fn new(d: f16, m: f16, multiples: [i8; 4]) -> Self {
        Self { d, m, multiples }
    }
}

/// Codes of 4, 5 or 6 bits for 16-bit activations: `W[n, k] = d s q - m t`, or with 6 bits `d s (q - 32)`.
///
/// ```
/// use lowbit_formats::{KQuantWeights, KScales, Weights, f16};
/// let scales = KScales::new(f16::from_f32(0.5), f16::ONE, [3, 0, 2, 0]);
/// let weights = KQuantWeights::new(5, [1, 2], &[0, 31], vec![scales])?;
/// assert_eq!(Weights::from(weights).dequantize_row(0), [-2.0, 44.5]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct KQuantWeights {
    pub(crate) bits: u32,
    /// Each code's lowest four bits, and any others.
    pub(crate) low: Codes,
    pub(crate) high: Option<Codes>,
    pub(crate) scales: Vec<KScales>,
    pub(crate) bias: Option<Vec<f32>>,
}

impl KQuantWeights {
    /// Takes one unsigned q for each weight, and `[N, ceil(K / 64)]` scales, both row-major.
    pub fn new(bits: u32, [n, k]: [usize; 2], codes: &[u8], scales: Vec<KScales>) -> Result<Self> {
        crate::limits::check_shape(n, k)?;
        check_length("the weight matrix", codes.len(), n * k)?;
        let max = (1 << (4 + kind_with(bits)?.extra_bits())) - 1;
        if let Some(at) = codes.iter().position(|&code| i64::from(code) > max) {
            let (row, column, value) = (at / k, at % k, codes[at].into());
            return Err(Error::OutOfRange { what: "the weight", row, column, value, min: 0, max });
        }
        Self::from_rows(bits, [n, k], |row, out| out.copy_from_slice(&codes[row * k..][..k]), scales)
    }

    /// `fill` writes a row's codes, one to a byte, and gives the same ones each time. Only their low `bits` are kept.
    pub(crate) fn from_rows(
        bits: u32,
        shape: [usize; 2],
        fill: impl Fn(usize, &mut [u8]) + Sync,
        scales: Vec<KScales>,
    ) -> Result<Self> {
        let kind = kind_with(bits)?;
        let low = Codes::from_rows(4, shape, &fill)?;
        check_scales(kind, shape, &scales)?;
        let fill_high = |row: usize, codes: &mut [u8]| {
            fill(row, codes);
            codes.iter_mut().for_each(|code| *code = *code >> 4 & ((1 << kind.extra_bits()) - 1));
        };
        let high = (bits > 4).then(|| Codes::from_rows(2, shape, fill_high)).transpose()?;
        Ok(Self { bits, low, high, scales, bias: None })
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.low.shape()
    }

    /// 4, 5 or 6.
    pub fn bits(&self) -> u32 {
        self.bits
    }

    #[inline]
    fn kind(&self) -> KQuant {
        KINDS[self.bits as usize - 4]
    }

    /// One q. Panics outside the matrix.
    pub fn code(&self, row: usize, column: usize) -> u8 {
        self.low.get(row, column) | self.high.as_ref().map_or(0, |high| high.get(row, column) << 4)
    }

    /// `[N, ceil(K / 64)]`.
    pub fn scales(&self) -> &[KScales] {
        &self.scales
    }

    /// The same values and bias as int4 or int8 weights, which take more memory, but can be fused with other such.
    pub fn to_int(&self) -> Result<IntWeights> {
        let ([n, k], size) = (self.shape(), self.kind().sub_block() as usize);
        let (bits, zero_point) = if self.high.is_some() { (8, self.zero_point()) } else { (4, 0) };
        let codes = Codes::from_rows(bits, [n, k], |row, codes| {
            codes.iter_mut().enumerate().for_each(|(column, code)| *code = self.code(row, column));
        })?;
        let groups = k.div_ceil(size);
        let table = |part: usize| {
            let value = |at: usize| self.scale_and_addend(at / groups, at % groups * size)[part];
            buffer::try_collect(n * groups, (0..n * groups).map(value))
        };
        let weights = IntWeights::new(codes, Groups::Size(size), table(0)?)?
            .with_zero_points(buffer::try_filled(zero_point, n * groups)?)?;
        let zeros = self.kind().has_minimums().then(|| table(1)).transpose()?;
        Ok(IntWeights { zeros, bias: self.bias.as_deref().map(buffer::try_copied).transpose()?, ..weights })
    }

    #[inline]
    fn spans(&self, row: usize) -> &[KScales] {
        let across = self.shape()[1].div_ceil(K_SPAN);
        &self.scales[row * across..][..across]
    }

    #[inline]
    fn zero_point(&self) -> u8 {
        if self.kind().has_minimums() { 0 } else { 32 }
    }

    /// Those of a column's sub-block. f32 holds both exactly.
    #[inline]
    fn scale_and_addend(&self, row: usize, column: usize) -> [f32; 2] {
        let KScales { d, m, multiples } = self.spans(row)[column / K_SPAN];
        let at = column % K_SPAN / self.kind().sub_block() as usize;
        let minimum =
            if self.kind().has_minimums() { m.to_f32() * f32::from(multiples[2 + at]) } else { 0.0 };
        [d.to_f32() * f32::from(multiples[at]), -minimum]
    }
}

fn kind_with(bits: u32) -> Result<KQuant> {
    let kind = KINDS.into_iter().find(|kind| 4 + kind.extra_bits() == bits);
    kind.ok_or_else(|| Error::Invalid(format!("K-quants have 4, 5 or 6 bits, and not {bits}")))
}

fn check_scales(kind: KQuant, [n, k]: [usize; 2], scales: &[KScales]) -> Result<()> {
    let across = k.div_ceil(K_SPAN);
    check_length("the scale tensor", scales.len(), n * across)?;
    for (at, &KScales { d, m, multiples }) in scales.iter().enumerate() {
        let fault = if !(d.is_finite() && m.is_finite()) {
            "a d or an m that is not finite"
        } else if kind.has_minimums() && multiples.iter().any(|multiple| !(0..64).contains(multiple)) {
            "an s or a t that is not from 0 to 63"
        } else if !kind.has_minimums() && m != f16::ZERO {
            "an m, which 6-bit codes do not take"
        } else {
            continue;
        };
        return Err(Error::Invalid(format!("span {} of row {} has {fault}", at % across, at / across)));
    }
    Ok(())
}

impl WeightFormat for KQuantWeights {
    fn describe(&self) -> Description<'_> {
        let (name, format) = match self.kind() {
            KQuant::Q4 => ("q4_k", formats::Q4_K),
            KQuant::Q5 => ("q5_k", formats::Q5_K),
            KQuant::Q6 => ("q6_k", formats::Q6_K),
        };
        Description {
            name,
            format,
            takes_f32: false,
            stacks: false,
            act_scale: None,
            activations: None,
            int8_x: None,
        }
    }

    fn activations_mut(&mut self) -> Option<&mut ActivationScaling> {
        None
    }

    fn packer(&self) -> std::result::Result<&dyn Pack, &'static str> {
        Ok(self)
    }
}
