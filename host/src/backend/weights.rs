//! A layer's packed weights on a card.

use std::sync::Arc;

use lowbit_formats::{Int8Scaling, Weights, pack};
use lowbit_kernels::catalog::formats::{MXFP4, MXFP4_A8, W4A8};
use lowbit_kernels::layout::{Scaling, TILE_ROWS};
use lowbit_kernels::params::{INTERLEAVED_COLUMNS, Packed, VECTOR, ZERO_COLUMN};

use super::task::{Shape, UNIT_RECORD};
use crate::error::{Result, ensure};
use crate::gpu::{Allocation, Gpu};

const _: () = assert!(pack::PADDING == ZERO_COLUMN);

pub struct DeviceWeights {
    pub shape: Shape,
    pub n: u32,
    pub k: u32,
    /// The columns of x as the product reads it, which a gather can make more than K.
    pub packed_k: u32,
    /// The codes, the records and the channels.
    arrays: Arc<[Allocation; 3]>,
    /// Whether those were another's first.
    is_view: bool,
    /// The prologue's table of columns, if any.
    pub columns: Allocation,
    /// Whether the prologue interleaves x's codes.
    pub interleaves: bool,
    /// The prologue's table of factors, if any.
    pub factors: Allocation,
    /// A record of ones, for whichever of the weights and x has no block scales when the other has.
    pub ones: Allocation,
    /// Whether every channel is known to have a scale of one, and no bias.
    pub has_unit_channels: bool,
    /// How x is scaled, where the weights decide that and not the call.
    pub int8_x: Option<Int8Scaling>,
    /// The host's copies of the prologue's two tables, from which a norm's is made.
    gather: Option<Vec<u32>>,
    act_scale: Option<Vec<f32>>,
}

impl DeviceWeights {
    pub fn new(gpu: &Gpu, up: &[Weights], gate: Option<&[Weights]>) -> Result<Self> {
        let packed = pack::pack(up, gate)?;
        let shape = Shape::of(&packed);
        let upload = |bytes: &[u8]| gpu.upload_immutable(bytes);
        let arrays = [upload(&packed.codes)?, upload(&packed.records)?, upload(packed.channel_bytes())?];
        Ok(Self {
            k: up[0].k() as u32,
            columns: gpu.upload_immutable(&whole_vectors(packed.gather.as_deref(), ZERO_COLUMN))?,
            factors: gpu.upload_immutable(&whole_vectors(packed.act_scale.as_deref(), 0.0))?,
            has_unit_channels: packed
                .channels
                .iter()
                .all(|channel| channel.scale == 1.0 && channel.bias.to_bits() == 0),
            int8_x: packed.int8_x,
            gather: packed.gather,
            act_scale: packed.act_scale,
            ..Self::over(gpu, shape, [packed.n, packed.k], arrays)?
        })
    }

    /// From immutable codes, records and channels, for an x that has the packed columns already.
    pub fn over(gpu: &Gpu, shape: Shape, [n, k]: [u32; 2], arrays: [Allocation; 3]) -> Result<Self> {
        let ones: &[f32] = match shape.format.scaling {
            Scaling::ChannelsOrBlocks => &[1.0; TILE_ROWS as usize],
            Scaling::Channels | Scaling::Groups | Scaling::BlockPairs | Scaling::SubBlocks(_) => &[],
        };
        Ok(Self {
            shape,
            n,
            k,
            packed_k: k,
            arrays: Arc::new(arrays),
            is_view: false,
            interleaves: false,
            columns: gpu.allocate(0)?,
            factors: gpu.allocate(0)?,
            ones: gpu.upload_immutable(ones)?,
            has_unit_channels: false,
            int8_x: None,
            gather: None,
            act_scale: None,
        })
    }

    /// The same int4 or MXFP4 arrays, for e4m3 x. Two steps of the one are a step of the other, in which each code has the
    /// same row and another column. So the prologue interleaves x, or where it cannot, gathers it in that order.
    pub fn for_fp8_x(&self, gpu: &Gpu) -> Result<Self> {
        let (Shape { record, steps, .. }, step) = (self.shape, W4A8.step_k());
        let format = if self.shape.format == MXFP4 { MXFP4_A8 } else { W4A8 };
        ensure!(
            steps.is_multiple_of(4) && (format == MXFP4_A8 || record.group_shift >= step.ilog2()),
            "FP8 x needs groups of a multiple of 128 that fill a multiple of 256 columns, and this layer's act-order gives others"
        );
        let interleaves = self.gather.is_none() && self.k.is_multiple_of(INTERLEAVED_COLUMNS);
        let logical = |column: u32| {
            let (run, within) = (column - column % INTERLEAVED_COLUMNS, column % INTERLEAVED_COLUMNS);
            match run + within % 2 * VECTOR + within / 2 {
                packed if packed >= self.packed_k => ZERO_COLUMN,
                packed => self.gather.as_ref().map_or(packed, |gather| gather[packed as usize]),
            }
        };
        let packed_k = self.packed_k.next_multiple_of(INTERLEAVED_COLUMNS);
        let gather = (!interleaves).then(|| Vec::from_iter((0..packed_k).map(logical)));
        Ok(Self {
            shape: Shape { format, steps: steps / 2, ..self.shape },
            packed_k,
            interleaves,
            arrays: Arc::clone(&self.arrays),
            is_view: true,
            columns: gpu.upload_immutable(gather.as_deref().unwrap_or_default())?,
            factors: gpu.allocate(0)?,
            ones: gpu.allocate(0)?,
            gather,
            act_scale: None,
            ..*self
        })
    }

    /// A view's are only its own tables.
    pub fn bytes(&self) -> usize {
        let arrays = self.arrays.iter().filter(|_| !self.is_view);
        arrays.chain([&self.columns, &self.factors, &self.ones]).map(Allocation::bytes).sum()
    }

    /// Whether the product can read x's own columns, as they are.
    pub fn takes_x_as_it_is(&self) -> bool {
        self.columns.bytes() == 0 && self.factors.bytes() == 0 && !self.interleaves
    }

    /// For each packed column, the gain of its logical column times any `act_scale`, or zero if it is padding.
    pub fn packed_factors(&self, gains: &[f32]) -> Vec<f64> {
        let factor = |packed: usize| {
            let logical = self.gather.as_ref().map_or(packed, |gather| gather[packed] as usize);
            let scale = self.act_scale.as_ref().map_or(1.0, |scales| scales[packed]);
            gains.get(logical).map_or(0.0, |&gain| f64::from(gain) * f64::from(scale))
        };
        (0..self.packed_k as usize).map(factor).collect()
    }

    /// As a product takes them.
    pub fn packed(&self) -> Packed {
        let Shape { format, record, row_tiles, steps, .. } = self.shape;
        let [codes, records, channels] = self.arrays.each_ref().map(Allocation::address);
        let (records, groups, record) = match record.float_bytes {
            0 => (self.ones.address(), 0, UNIT_RECORD),
            _ => (records, record.groups(steps * format.step_k()), record),
        };
        let tile_bytes = format.tile_bytes(steps);
        Packed { codes, records, channels, row_tiles, steps, tile_bytes, groups, record: record.into() }
    }
}

/// The prologue reads its tables a vector at a time.
pub fn whole_vectors<T: Clone>(table: Option<&[T]>, padding: T) -> Vec<T> {
    let mut table = table.unwrap_or_default().to_vec();
    table.resize(table.len().next_multiple_of(VECTOR as usize), padding);
    table
}
