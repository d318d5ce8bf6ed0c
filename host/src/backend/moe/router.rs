//! A block's router and its shared expert's gate on a card, and the two launches that apply them.

use lowbit_formats::moe::{MoeWeights, Scoring, Selection, SharedExpert};
use lowbit_formats::{Weights, bf16};
use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{
    ChooseParams, LogitsParams, Matrix, Norm, Number, PartialLogits, ROUTER_CHUNK, ROUTER_THREADS,
    RouterTile, STRIP_ROWS, choose_shared_bytes,
};

use crate::backend::moe_call::MoeCall;
use crate::backend::prologue::kernel_for;
use crate::error::{Error, Result};
use crate::gpu::{Allocation, Gpu, Grid, Queue};

/// The most slices of K, which is as many as the choice asks for at once.
pub const MOST_SLICES: u32 = 8;
/// Three bf16 hold the 24 bits of any f32.
const MOST_PLANES: usize = 3;
/// Past this many tokens, wide tiles alone give most SMs a block.
const MOST_NARROW_TOKENS: u32 = 64;

/// Where the results go in the workspace.
#[derive(Clone, Copy)]
pub struct RouterOutputs {
    pub logits: u64,
    pub ids: u64,
    pub weights: u64,
    pub shared_weights: u64,
}

pub struct DeviceRouter {
    /// The experts' rows and then the gate's, as `LogitsParams` takes them.
    planes: Allocation,
    plane_count: u32,
    padded_columns: u32,
    offsets: Allocation,
    /// How many of the rows are experts, and the scheme that chooses among them.
    experts: u32,
    selection: Option<Selection>,
    pub has_gate: bool,
}

impl DeviceRouter {
    pub fn new(gpu: &Gpu, block: &MoeWeights) -> Result<Self> {
        let (router, gate) = (block.router(), block.shared_expert().and_then(SharedExpert::gate));
        let selection = router.map(|router| router.selection().clone());
        let padded_columns = block.hidden_size().next_multiple_of(ROUTER_CHUNK as usize);
        let (mut values, mut offsets) = (Vec::new(), Vec::new());
        for weights in router.map(|router| router.weights()).into_iter().chain(gate) {
            let Weights::Plain(plain) = weights else {
                return Err(Error::Unsupported("no GPU kernel takes a quantised router".into()));
            };
            for row in 0..weights.n() {
                let start = values.len();
                values.resize(start + padded_columns, 0.0);
                plain.read_row(row, &mut values[start..start + weights.k()]);
                offsets.push([weights.bias().map_or(0.0, |bias| bias[row]), 0.0]);
            }
        }
        let corrections = selection.iter().flat_map(|selection| selection.correction.iter().flatten());
        offsets.iter_mut().zip(corrections).for_each(|(offsets, &correction)| offsets[1] = correction);
        let (planes, plane_count) = cut_into_planes(values);
        Ok(Self {
            planes: gpu.upload_immutable(&planes)?,
            plane_count,
            padded_columns: padded_columns as u32,
            offsets: gpu.upload_immutable(&offsets)?,
            experts: router.map_or(0, |router| router.weights().n() as u32),
            selection,
            has_gate: gate.is_some(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.planes.bytes() + self.offsets.bytes()
    }

    pub fn rows(&self) -> u32 {
        self.experts + u32::from(self.has_gate)
    }

    /// Finds any weights of the shared expert, and unless the call has them, each token's experts.
    ///
    /// # Safety
    /// x has `m` rows, and it, the norm and the outputs are valid until the work ends.
    pub unsafe fn launch(
        &self,
        queue: &Queue,
        (x, m, norm): (Matrix, u32, Norm),
        call: &MoeCall,
        outputs: RouterOutputs,
    ) -> Result<()> {
        let (chooses, is_invariant) = (call.choices.is_none(), call.options.batch_invariant);
        let skipped = if chooses { 0 } else { self.experts };
        let rows = self.rows() - skipped;
        if rows == 0 {
            return Ok(());
        }
        let tile =
            if m <= MOST_NARROW_TOKENS && !is_invariant { RouterTile::NARROW } else { RouterTile::WIDE };
        let row_sets = rows.div_ceil(tile.strips * STRIP_ROWS);
        let tiles = row_sets * m.div_ceil(8 * tile.eights);
        let wanted_slices =
            if is_invariant { MOST_SLICES } else { (2 * queue.sm_count / tiles).clamp(1, MOST_SLICES) };
        let slice_columns =
            self.padded_columns.div_ceil(wanted_slices).next_multiple_of(tile.round_columns());
        let logits = PartialLogits {
            address: outputs.logits,
            slices: self.padded_columns.div_ceil(slice_columns),
            m,
            rows,
        };
        let pitch = 2 * u64::from(self.padded_columns);
        let address = self.planes.address() + u64::from(skipped) * pitch;
        let product = LogitsParams {
            x,
            gains: norm.factors,
            weights: Matrix { address, pitch, columns: self.padded_columns, number: Number::Bf16 },
            plane_pitch: u64::from(self.rows()) * pitch,
            planes: self.plane_count,
            slice_columns,
            row_sets,
            logits,
        };
        let RouterOutputs { ids, weights, shared_weights, .. } = outputs;
        let offsets = self.offsets.address() + 8 * u64::from(skipped);
        let mut choice =
            ChooseParams { logits, x, norm, offsets, ids, weights, shared_weights, ..Default::default() };
        if let Some(selection) = self.selection.as_ref().filter(|_| chooses) {
            choice = with_selection(ChooseParams { experts: self.experts, ..choice }, selection)?;
        }
        let grid = |blocks, shared_bytes| Grid { blocks, threads: ROUTER_THREADS, cluster: 1, shared_bytes };
        let kernels = [kernel_for(queue.gpu, Job::Logits(tile))?, kernel_for(queue.gpu, Job::Choose)?];
        // SAFETY: the caller's promise, and each kernel gets its own parameters and the grid that they describe.
        unsafe {
            queue.launch(kernels[0], grid(tiles * logits.slices, tile.shared_bytes()), &product)?;
            queue.launch(kernels[1], grid(m, choose_shared_bytes(choice.experts)), &choice)
        }
    }
}

fn with_selection(params: ChooseParams, selection: &Selection) -> Result<ChooseParams> {
    Ok(ChooseParams {
        top_k: selection.top_k as u32,
        is_sigmoid: match selection.scoring {
            Scoring::Softmax => 0,
            Scoring::Sigmoid => 1,
            other => return Err(Error::Unsupported(format!("no GPU kernel routes by {other:?}"))),
        },
        normalizes: selection.normalize.into(),
        scale: selection.scale,
        groups: selection.groups as u32,
        kept_groups: selection.kept_groups as u32,
        ..params
    })
}

/// As few planes of bf16 as add up to the values, and their count. Each is cut off and not rounded, so none overflows.
fn cut_into_planes(mut rest: Vec<f32>) -> (Vec<bf16>, u32) {
    let (mut planes, mut count) = (Vec::new(), 0);
    while count == 0 || count < MOST_PLANES && rest.iter().any(|&value| value != 0.0) {
        planes.extend(rest.iter_mut().map(|value| {
            let term = bf16::from_bits((value.to_bits() >> 16) as u16);
            *value -= term.to_f32();
            term
        }));
        count += 1;
    }
    (planes, count as u32)
}

#[cfg(test)]
mod tests {
    use super::cut_into_planes;

    #[test]
    fn planes_add_up_to_the_weights_exactly_and_are_no_more_than_needed() {
        for (value, needed) in [(0.0, 1), (-1.5, 1), (1.0 + 2f32.powi(-10), 2), (-0.1, 3), (f32::MAX, 3)] {
            let (planes, count) = cut_into_planes(vec![value]);
            assert_eq!((planes.iter().map(|term| term.to_f64()).sum::<f64>(), count), (value.into(), needed));
        }
    }
}
