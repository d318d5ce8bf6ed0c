//! Cuts and joins 4-bit floats.

use super::{Fp4Scales, Fp4Weights};
use crate::Result;
use crate::format::{Joining, Reshape, Window, covering, join, join_codes};

impl Reshape for Fp4Weights {
    fn k_unit(&self) -> usize {
        self.block_size()
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        let kept = covering(&window.columns, self.block_size());
        let scales = match &self.scales {
            Fp4Scales::Mx(exponents) => Fp4Scales::Mx(window.table(exponents, &kept)?),
            Fp4Scales::Nv { blocks, channels } => {
                Fp4Scales::Nv { blocks: window.table(blocks, &kept)?, channels: window.channels(channels)? }
            }
        };
        let codes = window.codes(&self.codes, &window.columns)?;
        Ok(Self { codes, scales, made_for_4_bit_x: self.made_for_4_bit_x, bias: None })
    }

    fn difference(&self, _: &Self, _: Joining) -> Option<String> {
        None
    }

    fn fuse(_: [usize; 2], parts: &[&Self]) -> Result<Self> {
        let scales = match parts[0].scales {
            Fp4Scales::Mx(_) => Fp4Scales::Mx(join(parts, |part| part.tables().0)?),
            Fp4Scales::Nv { .. } => Fp4Scales::Nv {
                blocks: bytemuck::cast_vec(join(parts, |part| part.tables().0)?),
                channels: join(parts, |part| part.tables().1)?,
            },
        };
        let made_for_4_bit_x = parts.iter().any(|part| part.made_for_4_bit_x);
        Ok(Self { codes: join_codes(parts, |part| &part.codes)?, scales, made_for_4_bit_x, bias: None })
    }
}

impl Fp4Weights {
    /// The bytes of the blocks' scales, and any scales of the channels.
    pub(crate) fn tables(&self) -> (&[u8], &[f32]) {
        match &self.scales {
            Fp4Scales::Mx(exponents) => (exponents, &[]),
            Fp4Scales::Nv { blocks, channels } => (bytemuck::cast_slice(blocks), channels),
        }
    }
}
