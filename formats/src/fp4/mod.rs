//! MXFP4 and NVFP4: 4-bit floats in short blocks, for 16-bit activations.

mod decode;
mod pack;
pub(crate) mod quantize;
mod reshape;

use lowbit_kernels::catalog::formats::{MXFP4, NVFP4};

use crate::error::{check_finite, check_length};
use crate::format::{ActivationScaling, Codes, Description, Groups, Pack, WeightFormat};
use crate::number::{E2M1, E2M1_MAX, e8m0_to_f32};
use crate::{E4m3, Error, Fp8Scales, Fp8Weights, IntWeights, Result, buffer};

/// The columns that share a scale in MXFP4.
pub const MXFP4_BLOCK: usize = 32;
/// The columns that share a scale in NVFP4.
pub const NVFP4_BLOCK: usize = 16;

/// The scales of 4-bit floats. They multiply, and a row's last block may be short.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Fp4Scales {
    /// MXFP4's `[N, ceil(K / 32)]` e8m0 bytes, each `2^(byte - 127)`.
    Mx(Vec<u8>),
    /// NVFP4's two levels.
    Nv {
        /// `[N, ceil(K / 16)]`.
        blocks: Vec<E4m3>,
        /// `[N]`. A checkpoint has one for the tensor; each row keeps its own, so that layers fuse without loss.
        channels: Vec<f32>,
    },
}

/// e2m1 weights for 16-bit activations: `W[n, k] = e2m1(code) * scales`.
///
/// Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 negates.
///
/// ```
/// use lowbit_formats::{Codes, Fp4Scales, Fp4Weights, Weights};
/// let codes = Codes::from_unsigned(4, [1, 3], &[1, 7, 11])?;
/// let weights = Fp4Weights::new(codes, Fp4Scales::Mx(vec![128]))?;
/// assert_eq!(Weights::from(weights).dequantize_row(0), [1.0, 12.0, -3.0]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Fp4Weights {
    pub(crate) codes: Codes,
    pub(crate) scales: Fp4Scales,
    pub(crate) made_for_4_bit_x: bool,
    pub(crate) bias: Option<Vec<f32>>,
}

impl Fp4Weights {
    /// Refuses a scale that is NaN, and a weight that f32 cannot hold.
    pub fn new(codes: Codes, scales: Fp4Scales) -> Result<Self> {
        if codes.bits() != 4 {
            return Err(Error::Invalid(format!("e2m1 codes have 4 bits, but these have {}", codes.bits())));
        }
        let weights = Self { codes, scales, made_for_4_bit_x: false, bias: None };
        let ([n, _], what) = (weights.shape(), "the block-scale tensor");
        let count = n * weights.blocks_in_row();
        match &weights.scales {
            Fp4Scales::Mx(exponents) => {
                check_length(what, exponents.len(), count)?;
                check_finite(what, exponents.iter().map(|&byte| e8m0_to_f32(byte)))?;
            }
            Fp4Scales::Nv { blocks, channels } => {
                check_length(what, blocks.len(), count)?;
                check_finite(what, blocks.iter().map(|scale| scale.to_f32()))?;
                check_length("the channel-scale tensor", channels.len(), n)?;
                check_finite("the channel-scale tensor", channels.iter().copied())?;
            }
        }
        weights.check_no_overflow().map(|()| weights)
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.codes.shape()
    }

    /// The e2m1 codes.
    pub fn codes(&self) -> &Codes {
        &self.codes
    }

    /// The scales.
    pub fn scales(&self) -> &Fp4Scales {
        &self.scales
    }

    /// The columns that share a scale: 32 or 16.
    pub fn block_size(&self) -> usize {
        match self.scales {
            Fp4Scales::Mx(_) => MXFP4_BLOCK,
            Fp4Scales::Nv { .. } => NVFP4_BLOCK,
        }
    }

    /// Whether the checkpoint would quantise x to 4 bits too (W4A4). x stays in 16 bits all the same.
    pub fn made_for_4_bit_x(&self) -> bool {
        self.made_for_4_bit_x
    }

    /// The same layer as int8 in groups, in twice the memory or more. Twice an e2m1 value is a whole
    /// number, so MXFP4 loses nothing. NVFP4's two scales become one, which is rounded to f32.
    pub fn to_int8(&self) -> Result<IntWeights> {
        let ([n, _], across) = (self.shape(), self.blocks_in_row());
        let codes = Codes::from_rows(8, self.shape(), |row, codes| {
            self.codes.unpack_row(row, codes);
            codes.iter_mut().for_each(|code| *code = (2.0 * E2M1[usize::from(*code)] + 128.0) as u8);
        })?;
        let halved = |at: usize| self.block_scale(at) / 2.0 * self.channel_scale(at / across);
        let scales = buffer::try_collect(n * across, (0..n * across).map(halved))?;
        let bias = self.bias.as_deref().map(buffer::try_copied).transpose()?;
        Ok(IntWeights { bias, ..IntWeights::new(codes, Groups::Size(self.block_size()), scales)? })
    }

    /// The same layer as e4m3 with channel scales. MXFP4 loses nothing, but for blocks whose scale is under 2^-14 of their
    /// row's largest. NVFP4's weights are rounded.
    pub fn to_fp8(&self) -> Result<Fp8Weights> {
        let ([n, k], size, across) = (self.shape(), self.block_size(), self.blocks_in_row());
        // 6 times the largest power of two then becomes 384, which leaves no room for NVFP4's fractions.
        let headroom = if size == MXFP4_BLOCK { 6 } else { 5 };
        let unit = |row: usize| 2f64.powi(self.top_exponent(row).unwrap_or(0) - headroom);
        let units = buffer::try_collect(n, (0..n).map(unit))?;
        let value = |at: usize| {
            let (row, column) = (at / k, at % k);
            let scale = f64::from(self.block_scale(row * across + column / size)) / units[row];
            E4m3::from_f32((f64::from(E2M1[usize::from(self.codes.get(row, column))]) * scale) as f32)
        };
        let values = buffer::try_collect(n * k, (0..n * k).map(value))?;
        let scales = buffer::try_collect(n, (0..n).map(|row| units[row] as f32 * self.channel_scale(row)))?;
        let bias = self.bias.as_deref().map(buffer::try_copied).transpose()?;
        Ok(Fp8Weights { bias, ..Fp8Weights::new([n, k], values, Fp8Scales::Channel(scales))? })
    }

    fn blocks_in_row(&self) -> usize {
        self.shape()[1].div_ceil(self.block_size())
    }

    /// The scale at a position in `[N, blocks]`.
    #[inline(always)]
    fn block_scale(&self, at: usize) -> f32 {
        match &self.scales {
            Fp4Scales::Mx(exponents) => e8m0_to_f32(exponents[at]),
            Fp4Scales::Nv { blocks, .. } => blocks[at].finite_to_f32(),
        }
    }

    #[inline]
    fn channel_scale(&self, row: usize) -> f32 {
        match &self.scales {
            Fp4Scales::Mx(_) => 1.0,
            Fp4Scales::Nv { channels, .. } => channels[row],
        }
    }

    fn check_no_overflow(&self) -> Result<()> {
        let ([n, k], size, across) = (self.shape(), self.block_size(), self.blocks_in_row());
        for (row, block) in (0..n).flat_map(|row| (0..across).map(move |block| (row, block))) {
            let (scale, channel) = (self.block_scale(row * across + block), self.channel_scale(row));
            let overflows = |value: f32| !(value * scale * channel).is_finite();
            let mut columns = block * size..k.min((block + 1) * size);
            // Only a block with a vast scale has its codes looked at.
            if overflows(E2M1_MAX)
                && let Some(column) =
                    columns.find(|&at| overflows(E2M1[usize::from(self.codes.get(row, at))]))
            {
                return Err(Error::Invalid(format!(
                    "the weight at row {row}, column {column} has so large a scale that f32 cannot hold it"
                )));
            }
        }
        Ok(())
    }
}

impl WeightFormat for Fp4Weights {
    fn describe(&self) -> Description<'_> {
        let (name, format) = match self.scales {
            Fp4Scales::Mx(_) => ("mxfp4", MXFP4),
            Fp4Scales::Nv { .. } => ("nvfp4", NVFP4),
        };
        Description {
            name,
            format,
            takes_f32: false,
            stacks: true,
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
