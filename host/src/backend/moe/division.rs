//! Plans one of the experts' own products: its kernel, the division of its work, and its shared memory.

use std::fmt;

use lowbit_kernels::catalog::{EXPERT_PRODUCTS, ExpertProduct, Method};
use lowbit_kernels::layout::STEP_X_BYTES;
use lowbit_kernels::params::{
    EXPERT_STAGES, EXPERT_SUMS_BYTES, EXPERT_WARPS, ExpertLayout, Number, TILE_CHANNEL_BYTES,
    expert_span_steps, resident_expert_warps,
};
use lowbit_kernels::target::Target;

use crate::backend::machine::Machine;
use crate::backend::moe_call::Division;
use crate::backend::task::Shape;
use crate::error::{Error, Result};
use crate::gpu::Grid;

/// A stage starts at a multiple of this, so that its swizzled rows fall on the banks as they should.
const STAGE_ALIGNMENT: u32 = 128;
/// With fewer stages than this, blocks do not share an SM.
const LEAST_SHARED_STAGES: u32 = 3;
/// A block numbers its barriers at run time, so ptxas gives it all 16, of an SM's 64.
const MOST_RESIDENT_BLOCKS: u32 = 4;

// The costs are in the time that one warp takes for one span. They are estimates, which no timings have been fitted to.
/// The warps that keep an SM's share of memory busy.
const SATURATING_WARPS: f64 = 8.0;
/// An item's epilogue, and what adding its turns takes besides.
const ITEM_COST: f64 = 0.5;
const TURNS_COST: f64 = 0.25;
/// A byte of x, which comes from L2, beside a byte of the weights.
const X_BYTE_COST: f64 = 0.25;
/// What a ring of two stages loses by draining while one is held.
const SHALLOW_RING_COST: f64 = 1.15;

/// One product to plan.
#[derive(Clone, Copy, Debug)]
pub struct ProductTask {
    pub machine: Machine,
    pub shape: Shape,
    /// x as the tensor cores take it.
    pub x: Number,
    /// The most tokens of a tile, and the most tiles.
    pub tile_tokens: u32,
    pub most_tiles: u32,
    /// The tiles and the visits that there are likely to be.
    pub likely: (f64, f64),
}

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct ProductPlan {
    pub kernel: &'static ExpertProduct,
    pub division: Division,
    pub row_sets: u32,
    pub rounds: u32,
    pub shared: ExpertLayout,
    pub grid: Grid,
    blocks_per_sm: u32,
}

/// The kernels that give a right result for these weights.
pub fn kernels(target: Target, shape: Shape) -> impl Iterator<Item = &'static ExpertProduct> {
    let record = shape.record;
    EXPERT_PRODUCTS.iter().filter(move |kernel| {
        let takes_groups = record.float_bytes == 0 || kernel.run.ilog2() <= record.group_shift;
        let suits_addends = (kernel.method == Method::Precise) == record.has_addends;
        kernel.target == target && kernel.format == shape.format && takes_groups && suits_addends
    })
}

impl ProductTask {
    /// The cheapest plan, unless one with the wanted division fits.
    pub fn plan(&self, wanted: Option<Division>) -> Result<ProductPlan> {
        let kernel = kernels(self.machine.skeleton.target(), self.shape)
            .filter(|kernel| kernel.x == self.x && kernel.tokens >= self.tile_tokens)
            .min_by_key(|kernel| (kernel.tokens, u32::MAX - kernel.run));
        let most = EXPERT_WARPS.ilog2();
        let divisions = (0..=most)
            .flat_map(|k_shift| (0..=most - k_shift).map(move |row_shift| Division { row_shift, k_shift }));
        let plans = divisions.filter_map(|division| self.plan_as(kernel?, division));
        let cost = |plan: &ProductPlan| if Some(plan.division) == wanted { 0.0 } else { self.cost(plan) };
        plans.min_by(|a, b| cost(a).total_cmp(&cost(b))).ok_or_else(|| {
            Error::Unsupported(format!("no kernel for {} experts fits this card", self.shape.format.name))
        })
    }

    fn plan_as(&self, kernel: &'static ExpertProduct, division: Division) -> Option<ProductPlan> {
        let Division { row_shift, k_shift } = division;
        let warps = 1 << (row_shift + k_shift);
        let (stage, fixed_bytes) = (self.stage(division), warps * EXPERT_SUMS_BYTES + 16 * EXPERT_STAGES);
        let stages_for = |blocks: u32| {
            let room = self.machine.shared_bytes_for_each_of(blocks).saturating_sub(fixed_bytes);
            (room / stage.stage_bytes).min(EXPERT_STAGES)
        };
        let most_blocks = (resident_expert_warps(kernel.tokens) / (warps + 1)).min(MOST_RESIDENT_BLOCKS);
        let blocks_per_sm =
            (2..=most_blocks).rfind(|&blocks| stages_for(blocks) >= LEAST_SHARED_STAGES).unwrap_or(1);
        let stages = Some(stages_for(blocks_per_sm)).filter(|&stages| stages >= 2)?;
        let sums = stages * stage.stage_bytes;
        let row_sets = self.shape.row_tiles.div_ceil(1 << row_shift);
        // The kernel counts items in 32 bits, up to one grid past the last.
        let items = self.most_tiles.checked_mul(row_sets).filter(|&items| items <= i32::MAX as u32)?;
        Some(ProductPlan {
            kernel,
            division,
            row_sets,
            rounds: self.shape.steps.div_ceil(expert_span_steps(self.shape.format) << k_shift),
            shared: ExpertLayout { stages, sums, barriers: sums + warps * EXPERT_SUMS_BYTES, ..stage },
            grid: Grid {
                blocks: items.min(blocks_per_sm * self.machine.sm_count()),
                threads: 32 * (warps + 1),
                cluster: 1,
                shared_bytes: sums + fixed_bytes,
            },
            blocks_per_sm,
        })
    }

    /// The part of the layout that lies within a stage.
    fn stage(&self, Division { row_shift, k_shift }: Division) -> ExpertLayout {
        let Shape { format, record, .. } = self.shape;
        let steps = expert_span_steps(format) << k_shift;
        let record_room = record.groups(steps * format.step_k()) * record.bytes();
        let token_pitch = steps * STEP_X_BYTES + 16;
        let records = (steps * format.step_bytes()) << row_shift;
        let channels = records + (record_room << row_shift);
        let x = channels + (TILE_CHANNEL_BYTES << row_shift);
        let header = x + self.tile_tokens * token_pitch;
        let x_scales = header + 16;
        let scale_bytes = format.x.quantizer().map_or(0, |_| (4 * self.tile_tokens) << k_shift);
        let stage_bytes = (x_scales + scale_bytes).next_multiple_of(STAGE_ALIGNMENT);
        ExpertLayout {
            stage_bytes,
            records,
            record_room,
            channels,
            x,
            token_pitch,
            x_scales,
            header,
            ..Default::default()
        }
    }

    fn cost(&self, plan: &ProductPlan) -> f64 {
        let (Division { row_shift, k_shift }, (tiles, visits)) = (plan.division, self.likely);
        let items_per_sm = tiles.max(1.0) * f64::from(plan.row_sets) / f64::from(self.machine.sm_count());
        let side_by_side = items_per_sm.ceil().min(plan.blocks_per_sm.into());
        let waves = (items_per_sm / side_by_side).ceil();

        let (format, row_tiles) = (self.shape.format, f64::from(1 << row_shift));
        let x_share = visits / tiles * f64::from(STEP_X_BYTES) / (row_tiles * f64::from(format.step_bytes()));
        let warps = side_by_side * row_tiles * f64::from(1 << k_shift);
        let round = (warps / SATURATING_WARPS).max(1.0) * (1.0 + X_BYTE_COST * x_share);
        let rounds = f64::from(plan.rounds) + ITEM_COST + if k_shift == 0 { 0.0 } else { TURNS_COST };
        waves * rounds * round * if plan.shared.stages == 2 { SHALLOW_RING_COST } else { 1.0 }
    }
}

impl fmt::Display for ProductPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, division: Division { row_shift, k_shift }, shared, grid, .. } = self;
        let (tiles, turns) = (1 << row_shift, 1 << k_shift);
        write!(f, "{} tiles={tiles} turns={turns} stages={}: ", kernel.name, shared.stages)?;
        write!(f, "{} blocks of {} threads", grid.blocks, grid.threads)
    }
}

#[cfg(test)]
mod tests {
    use lowbit_kernels::catalog::Skeleton;
    use lowbit_kernels::layout::{Record, Scaling, row_tiles};

    use super::super::path::Traffic;
    use super::*;

    /// H, I, E and top-k of Qwen3-30B-A3B, a rank of DeepSeek-V3, and Mixtral.
    const BLOCKS: [[u32; 4]; 3] = [[2048, 768, 128, 8], [7168, 256, 256, 8], [4096, 14336, 8, 2]];

    /// An H100, an A100 and an RTX 4090.
    fn machines() -> [Machine; 3] {
        [(Skeleton::Hopper, 132, 228), (Skeleton::Mma, 108, 164), (Skeleton::Mma, 128, 100)].map(
            |(skeleton, sm_count, kilobytes)| Machine {
                skeleton,
                shared_bytes_per_block: (kilobytes - 1) << 10,
                shared_bytes_per_sm: kilobytes << 10,
                racecheck: false,
                clusters: [sm_count; 8],
            },
        )
    }

    /// Both products of a block, with the largest records that this kernel takes.
    fn tasks(machine: Machine, kernel: &ExpertProduct, block: [u32; 4], m: u32) -> [ProductTask; 2] {
        let (format, [hidden, width, experts, top_k]) = (kernel.format, block);
        let record = Record {
            float_bytes: if format.scaling == Scaling::Channels { 0 } else { 4 },
            group_shift: kernel.run.ilog2(),
            has_addends: kernel.method == Method::Precise,
            has_zero_points: format.scaling == Scaling::Groups,
            ..Record::default()
        };
        let traffic = Traffic::new(m, top_k, experts, None);
        [(width, hidden, true), (hidden, width, false)].map(|(n, k, gated)| ProductTask {
            machine,
            shape: Shape {
                format,
                record,
                experts,
                gated,
                row_tiles: row_tiles(n, gated),
                steps: format.steps(k),
            },
            x: kernel.x,
            tile_tokens: traffic.tile_tokens(),
            most_tiles: m * top_k,
            likely: traffic.likely_tiles(experts, false),
        })
    }

    #[test]
    fn real_blocks_have_plans_that_fit_each_card() {
        for machine in machines() {
            for kernel in EXPERT_PRODUCTS.iter().filter(|kernel| kernel.target == machine.skeleton.target()) {
                for (block, m) in BLOCKS.iter().flat_map(|&block| [1, 4, 16, 128, 2048].map(|m| (block, m))) {
                    for task in tasks(machine, kernel, block, m) {
                        let plan = task.plan(None).unwrap();
                        assert!(
                            plan.grid.shared_bytes <= machine.shared_bytes_for_each_of(plan.blocks_per_sm)
                        );
                    }
                }
            }
        }
    }
}
