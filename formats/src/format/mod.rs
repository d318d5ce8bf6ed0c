//! What the rest of the crate asks of a weight format, and the parts from which formats are built.
//!
//! A format is a folder beside this one, whose type implements [`WeightFormat`] and has a line in the list in
//! [`crate::weights`], and a definition of its own in [`crate::reference`]. No method here has a default, so the
//! compiler names whatever a new format has left out.

mod codes;
mod groups;
mod int8_scaling;
mod packing;
mod reshaping;
mod scaling;

pub use codes::Codes;
pub(crate) use codes::unpack;
pub use groups::Groups;
pub use int8_scaling::Int8Scaling;
use lowbit_kernels::layout::Format;
pub(crate) use packing::{Pack, RowCodes, RowScales, power_to_take_out};
pub(crate) use reshaping::{Joining, Reshape, Window, covering, join, join_codes, join_optional};
pub use scaling::{ActivationScaling, FP8_BLOCK};

/// One kind of logical weights.
pub(crate) trait WeightFormat: Decode + Reshape {
    fn describe(&self) -> Description<'_>;

    /// [`Description::activations`], to change.
    fn activations_mut(&mut self) -> Option<&mut ActivationScaling>;

    /// Or else why no kernel takes these weights.
    fn packer(&self) -> Result<&dyn Pack, &'static str>;
}

/// What generic code may know of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Description<'a> {
    /// What users call it.
    pub name: &'static str,
    /// Its entry in the kernels' catalogue, or where it has no kernel, one of the same form.
    pub format: Format,
    /// Whether x may be f32 too, which only the CPU multiplies.
    pub takes_f32: bool,
    /// Whether several matrices run as experts in one launch.
    pub stacks: bool,
    /// `[K]` factors for x, where it stays 16-bit.
    pub act_scale: Option<&'a [f32]>,
    /// How x is scaled, where it becomes e4m3.
    pub activations: Option<ActivationScaling>,
    /// How 16-bit x is scaled, where it becomes int8 by a rule other than BitNet's.
    pub int8_x: Option<Int8Scaling>,
}

/// Turns stored weights into numbers for the CPU back end.
pub(crate) trait Decode {
    /// Writes the first K of `out`, which is padded to whole vectors. `scratch` is K bytes.
    ///
    /// Mark it `#[inline(always)]`, with all that it calls, so that it is compiled with the caller's wider vectors.
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]);

    /// The part of a row's scale that `decode_row` leaves for after the sum.
    fn scale_after_sum(&self, row: usize) -> f32;
}
