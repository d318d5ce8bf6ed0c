//! Weight-only int4 and int8.

mod decode;
mod pack;
pub(crate) mod quantize;
mod reshape;

use lowbit_kernels::catalog::formats;
use lowbit_kernels::layout::Format;

use crate::error::{check_length, finite_vector};
use crate::format::{ActivationScaling, Codes, Description, Groups, Pack, WeightFormat};
use crate::{Error, Result};

/// int4 or int8 weights for 16-bit activations: `W[n, k] = (code - zero_point) * scale + zero`.
///
/// Columns are always in x's order. Scales, zero points and zeros are row-major `[N, groups]`.
///
/// ```
/// use lowbit_formats::{Codes, Groups, IntWeights, Weights};
/// let codes = Codes::from_signed(4, [1, 3], &[-8, 0, 7])?;
/// let weights = IntWeights::new(codes, Groups::PerChannel, vec![0.5])?;
/// assert_eq!(Weights::from(weights).dequantize_row(0), [-4.0, 0.0, 3.5]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct IntWeights {
    pub(crate) codes: Codes,
    pub(crate) groups: Groups,
    pub(crate) scales: Vec<f32>,
    pub(crate) zero_points: Option<Vec<u8>>,
    pub(crate) zeros: Option<Vec<f32>>,
    pub(crate) act_scale: Option<Vec<f32>>,
    pub(crate) bias: Option<Vec<f32>>,
}

impl IntWeights {
    /// Symmetric weights, whose zero point is `2^(bits - 1)`. f16 and bf16 scales lose nothing as f32.
    pub fn new(codes: Codes, groups: Groups, scales: Vec<f32>) -> Result<Self> {
        if format_with(codes.bits()).is_none() {
            return Err(Error::Invalid(
                "weight-only codes have 4 or 8 bits; 2 bits are for ternary layers".into(),
            ));
        }
        let [n, k] = codes.shape();
        let groups = groups.validated(k)?;
        let scales = finite_vector("the scale tensor", scales, n * groups.count(k))?;
        Ok(Self { codes, groups, scales, zero_points: None, zeros: None, act_scale: None, bias: None })
    }

    /// Sets integer zero points, as unsigned codes, as GPTQ and AWQ have them.
    pub fn with_zero_points(mut self, zero_points: Vec<u8>) -> Result<Self> {
        check_length("the zero-point tensor", zero_points.len(), self.scales.len())?;
        let (max, groups) = ((1 << self.bits()) - 1, self.group_count());
        if let Some(at) = zero_points.iter().position(|&point| i64::from(point) > max) {
            let (row, column, value) = (at / groups, at % groups, zero_points[at].into());
            return Err(Error::OutOfRange { what: "the zero point", row, column, value, min: 0, max });
        }
        let symmetric = zero_points.iter().all(|&point| point == self.middle_code());
        self.zero_points = (!symmetric).then_some(zero_points);
        Ok(self)
    }

    /// Sets floating-point addends, as TensorRT-LLM has them.
    pub fn with_zeros(mut self, zeros: Vec<f32>) -> Result<Self> {
        self.zeros = Some(finite_vector("the zero tensor", zeros, self.scales.len())?);
        Ok(self)
    }

    /// Sets `[K]` factors for x. Each product is rounded to x's type.
    pub fn with_act_scale(mut self, act_scale: Vec<f32>) -> Result<Self> {
        self.act_scale = Some(finite_vector("act_scale", act_scale, self.shape()[1])?);
        Ok(self)
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.codes.shape()
    }

    /// 4 or 8.
    pub fn bits(&self) -> u32 {
        self.codes.bits()
    }

    /// The unsigned codes.
    pub fn codes(&self) -> &Codes {
        &self.codes
    }

    /// The groups, in their simplest form: an index in plain runs reads back as a size, and one group as
    /// per channel.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// Groups in one row.
    pub fn group_count(&self) -> usize {
        self.groups.count(self.shape()[1])
    }

    /// `[N, groups]`.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// `[N, groups]`, or `None` where all are `2^(bits - 1)`.
    pub fn zero_points(&self) -> Option<&[u8]> {
        self.zero_points.as_deref()
    }

    /// `[N, groups]`.
    pub fn zeros(&self) -> Option<&[f32]> {
        self.zeros.as_deref()
    }

    /// `[K]`.
    pub fn act_scale(&self) -> Option<&[f32]> {
        self.act_scale.as_deref()
    }

    pub(crate) fn middle_code(&self) -> u8 {
        1 << (self.bits() - 1)
    }

    /// The zero point at a position in `[N, groups]`.
    #[inline]
    pub(crate) fn zero_point(&self, at: usize) -> u8 {
        self.zero_points.as_ref().map_or(self.middle_code(), |points| points[at])
    }

    /// The addend at a position in `[N, groups]`.
    #[inline]
    pub(crate) fn zero(&self, at: usize) -> f32 {
        self.zeros.as_ref().map_or(0.0, |zeros| zeros[at])
    }
}

/// The name and the format of weights whose codes have this many bits.
fn format_with(bits: u32) -> Option<(&'static str, Format)> {
    [("int4", formats::INT4), ("int8", formats::INT8)]
        .into_iter()
        .find(|(_, format)| format.coding.bits == bits)
}

impl WeightFormat for IntWeights {
    fn describe(&self) -> Description<'_> {
        let (name, format) = format_with(self.bits()).expect("checked when made");
        Description {
            name,
            format,
            takes_f32: false,
            stacks: false,
            act_scale: self.act_scale(),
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
