//! Plans one of the experts' own products: its kernel, the division of its work, and its shared memory.

use std::fmt;

use lowbit_kernels::catalog::{EXPERT_PRODUCTS, ExpertProduct, Method};
use lowbit_kernels::layout::{STEP_X_BYTES, Scaling};
use lowbit_kernels::params::{
    EXPERT_LOADERS, EXPERT_STAGES, EXPERT_SUMS_BYTES, EXPERT_WARPS, ExpertLayout, Number, RingLayout,
    TILE_CHANNEL_BYTES, TILE_STRIPS, expert_span_steps, resident_expert_warps,
};
use lowbit_kernels::target::Target;

use crate::backend::machine::Machine;
use crate::backend::moe_call::Division;
use crate::backend::task::Shape;
use crate::error::{Error, Result};
use crate::gpu::Grid;

/// A stage starts at a multiple of this, so that its swizzled rows fall on the banks as they should.
const STAGE_ALIGNMENT: u32 = 128;
/// wgmma needs the whole period of the swizzle.
const JOINT_ALIGNMENT: u32 = 1024;
/// With more than this on their way to each SM, what is needed first is served late, and the launch is slower.
const MOST_BYTES_IN_FLIGHT: u32 = 120 << 10;
/// With fewer stages than this, blocks do not share an SM.
const LEAST_SHARED_STAGES: u32 = 3;
/// A block numbers its barriers at run time, so ptxas gives it all 16, of an SM's 64.
const MOST_RESIDENT_BLOCKS: u32 = 4;

// The costs are in the time that one warp takes for one span.
/// The warps that keep an SM's share of memory busy.
const SATURATING_WARPS: f64 = 8.0;
/// Finishing one strip. The warps that take turns in a row tile share out its strips.
const STRIP_COST: f64 = 0.3;
/// What a block of the most warps loses by leaving less room for the next product's.
const LARGE_BLOCK_COST: f64 = 1.1;
/// A byte of x, which comes from L2, beside a byte of the weights.
const X_BYTE_COST: f64 = 0.25;
/// What a ring of two stages loses by draining while one is held.
const SHALLOW_RING_COST: f64 = 1.15;

/// One product to plan.
#[derive(Clone, Copy, Debug)]
pub struct ProductTask {
    pub machine: Machine,
    pub shape: Shape,
    /// x as the kernel is given it.
    pub x: Number,
    /// The most tokens of a tile, and the most tiles.
    pub tile_tokens: u32,
    pub most_tiles: u32,
    /// The tiles and the visits that there are likely to be.
    pub likely: (f64, f64),
}

/// How a product's work is cut up, and where it lies.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub division: Division,
    pub row_sets: u32,
    pub rounds: u32,
    pub shared: ExpertLayout,
}

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct ProductPlan {
    pub kernel: &'static ExpertProduct,
    pub work: Work,
    pub grid: Grid,
    blocks_per_sm: u32,
}

/// The cheapest kernel that gives a right result for these weights and this x, in tiles of this many tokens.
pub fn kernel(target: Target, shape: Shape, x: Number, tokens: u32) -> Option<&'static ExpertProduct> {
    kernel_among(EXPERT_PRODUCTS, target, shape, x, tokens)
}

/// The same from any list.
pub fn kernel_among(
    kernels: &'static [ExpertProduct],
    target: Target,
    shape: Shape,
    x: Number,
    tokens: u32,
) -> Option<&'static ExpertProduct> {
    let (record, x) = (shape.record, shape.format.x.quantizer().map_or(x, Number::quantized_by));
    let suits = |kernel: &&ExpertProduct| {
        let takes_groups = record.float_bytes == 0 || kernel.run.ilog2() <= record.group_shift;
        let suits_addends = shape.format.scaling != Scaling::Groups
            || (kernel.method == Method::Precise) == record.has_addends;
        let operands = (kernel.target, kernel.format, kernel.x);
        operands == (target, shape.format, x) && kernel.tokens >= tokens && takes_groups && suits_addends
    };
    kernels.iter().filter(suits).min_by_key(|kernel| (kernel.tokens, u32::MAX - kernel.run))
}

/// The most stages that are of use, where those of an SM's blocks have this many bytes between them.
pub fn most_stages(stage_bytes: u32) -> u32 {
    (MOST_BYTES_IN_FLIGHT / stage_bytes).clamp(2, EXPERT_STAGES)
}

pub fn no_kernel_fits(shape: Shape) -> Error {
    Error::Unsupported(format!("no kernel for {} experts fits this card", shape.format.name))
}

impl ProductTask {
    /// The cheapest plan, unless one with the wanted division fits.
    pub fn plan(&self, wanted: Option<Division>) -> Result<ProductPlan> {
        self.least(|plan| if Some(plan.work.division) == wanted { 0.0 } else { self.cost(plan) })
    }

    /// The cheapest plan in which two warps take turns, or one if no such plan fits. Which it is does not depend on M.
    pub fn plan_in_fixed_turns(&self) -> Result<ProductPlan> {
        self.least(|plan| (plan.work.division.k_shift != 1, plan.work.division.k_shift, self.cost(plan)))
    }

    fn least<K: PartialOrd>(&self, key: impl Fn(&ProductPlan) -> K) -> Result<ProductPlan> {
        let kernel = kernel(self.machine.skeleton.target(), self.shape, self.x, self.tile_tokens);
        let most = EXPERT_WARPS.ilog2();
        let divisions = (0..=most)
            .flat_map(|k_shift| (0..=most - k_shift).map(move |row_shift| Division { row_shift, k_shift }));
        let plans = divisions.filter_map(|division| self.plan_as(kernel?, division));
        let least = plans.reduce(|least, plan| if key(&plan) < key(&least) { plan } else { least });
        least.ok_or_else(|| no_kernel_fits(self.shape))
    }

    fn plan_as(&self, kernel: &'static ExpertProduct, division: Division) -> Option<ProductPlan> {
        let Division { row_shift, k_shift } = division;
        let warps = Some(1 << (row_shift + k_shift)).filter(|&warps| warps >= 4 || !kernel.is_joint())?;
        let work @ Work { row_sets, rounds, shared: stage, .. } = self.work(kernel, division);
        let fixed_bytes = warps * EXPERT_SUMS_BYTES + 16 * EXPERT_STAGES;
        let stages_for = |blocks: u32| {
            let room = self.machine.shared_bytes_for_each_of(blocks).saturating_sub(fixed_bytes);
            (room / stage.ring.stage_bytes).min(EXPERT_STAGES)
        };
        let (likely_items, sm_count) =
            (self.likely.0.max(1.0) * f64::from(row_sets), self.machine.sm_count());

        // A joint product holds a stage so briefly that two are enough.
        let least_stages = if kernel.is_joint() { 2 } else { LEAST_SHARED_STAGES };
        let most_blocks =
            (resident_expert_warps(kernel.tokens) / (warps + EXPERT_LOADERS)).min(MOST_RESIDENT_BLOCKS);
        let most_blocks = (2..=most_blocks).rfind(|&blocks| stages_for(blocks) >= least_stages).unwrap_or(1);
        let blocks_per_sm = most_blocks.min((likely_items / f64::from(sm_count)).ceil() as u32);
        // Unless half the SMs are idle anyway, a place is kept for a block of the next product, to fill its ring meanwhile.
        let keeps_a_place = 2.0 * likely_items > f64::from(sm_count);
        let places = most_blocks.min(blocks_per_sm + u32::from(keeps_a_place));
        let stages = Some(stages_for(places)).filter(|&stages| stages >= 2)?;
        let stages = if likely_items <= f64::from(blocks_per_sm * sm_count) {
            stages.min(rounds.max(2))
        } else {
            stages
        };

        let sums = stages * stage.ring.stage_bytes;
        let ring = RingLayout { stages, barriers: sums + warps * EXPERT_SUMS_BYTES, ..stage.ring };
        // The kernel counts items in 32 bits, up to one grid past the last.
        let items = self.most_tiles.checked_mul(row_sets).filter(|&items| items <= i32::MAX as u32)?;
        Some(ProductPlan {
            kernel,
            work: Work { shared: ExpertLayout { ring, sums, ..stage }, ..work },
            grid: Grid {
                blocks: items.min(blocks_per_sm * sm_count),
                threads: 32 * (warps + EXPERT_LOADERS),
                cluster: 1,
                shared_bytes: sums + fixed_bytes,
            },
            blocks_per_sm,
        })
    }

    /// Its layout has only what lies within a stage.
    pub fn work(&self, kernel: &ExpertProduct, division: Division) -> Work {
        let Shape { format, row_tiles, steps, .. } = self.shape;
        Work {
            division,
            row_sets: row_tiles.div_ceil(1 << division.row_shift),
            rounds: steps.div_ceil(expert_span_steps(format) << division.k_shift),
            shared: self.stage(kernel, division),
        }
    }

    fn stage(&self, kernel: &ExpertProduct, Division { row_shift, k_shift }: Division) -> ExpertLayout {
        let Shape { format, record, .. } = self.shape;
        let steps = expert_span_steps(format) << k_shift;
        let record_room = record.groups(steps * format.step_k()) * record.bytes();
        let token_pitch = ((steps * format.step_k()) << self.x.size_shift()) + 16;
        let records = (steps * format.step_bytes()) << row_shift;
        let channels = records + (record_room << row_shift);
        let x = channels + (TILE_CHANNEL_BYTES << row_shift);
        let header = x + self.tile_tokens * token_pitch;
        let x_scales = header + 16;
        let scale_bytes = format.x.quantizer().map_or(0, |_| (4 * self.tile_tokens) << k_shift);
        let stage_bytes = (x_scales + scale_bytes).next_multiple_of(if kernel.is_joint() {
            JOINT_ALIGNMENT
        } else {
            STAGE_ALIGNMENT
        });
        ExpertLayout {
            ring: RingLayout { stage_bytes, ..RingLayout::default() },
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
        let (Division { row_shift, k_shift }, (tiles, visits)) = (plan.work.division, self.likely);
        let items_per_sm =
            tiles.max(1.0) * f64::from(plan.work.row_sets) / f64::from(self.machine.sm_count());
        let side_by_side = items_per_sm.ceil().min(plan.blocks_per_sm.into());
        let waves = (items_per_sm / side_by_side).ceil();

        let (format, row_tiles) = (self.shape.format, f64::from(1 << row_shift));
        let x_share = visits / tiles * f64::from(STEP_X_BYTES) / (row_tiles * f64::from(format.step_bytes()));
        let warps = side_by_side * row_tiles * f64::from(1 << k_shift);
        let round = (warps / SATURATING_WARPS).max(1.0) * (1.0 + X_BYTE_COST * x_share);
        let rounds = f64::from(plan.work.rounds) + STRIP_COST * f64::from((TILE_STRIPS >> k_shift).max(1));
        let is_shallow = plan.work.shared.ring.stages == 2 && plan.work.rounds > 2 && !plan.kernel.is_joint();
        let is_large = 1 << (row_shift + k_shift) == EXPERT_WARPS;
        let factor = |applies: bool, cost: f64| if applies { cost } else { 1.0 };
        waves * rounds * round * factor(is_shallow, SHALLOW_RING_COST) * factor(is_large, LARGE_BLOCK_COST)
    }
}

impl fmt::Display for ProductPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kernel, work: Work { division: Division { row_shift, k_shift }, shared, .. }, grid, ..
        } = self;
        let (tiles, turns) = (1 << row_shift, 1 << k_shift);
        write!(f, "{} tiles={tiles} turns={turns} stages={}: ", kernel.name, shared.ring.stages)?;
        write!(f, "{} blocks of {} threads", grid.blocks, grid.threads)
    }
}

#[cfg(test)]
mod tests {
    use lowbit_kernels::catalog::Skeleton;
    use lowbit_kernels::layout::{Record, row_tiles};

    use super::super::path::{Offers, Traffic};
    use super::*;

    /// H, I, E and top-k of Qwen3-30B-A3B, a rank of DeepSeek-V3, and Mixtral.
    const BLOCKS: [[u32; 4]; 3] = [[2048, 768, 128, 8], [7168, 256, 256, 8], [4096, 14336, 8, 2]];

    /// An H100, an A100 and an RTX 4090.
    fn machines() -> [Machine; 3] {
        [(Skeleton::Hopper, 132, 228), (Skeleton::Mma, 108, 164), (Skeleton::Mma, 128, 100)].map(
            |(skeleton, sm_count, kilobytes)| Machine {
                skeleton,
                target: skeleton.target(),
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
            float_bytes: match format.scaling {
                Scaling::Channels => 0,
                Scaling::SubBlocks(kind) => kind.row_bytes(),
                Scaling::Groups | Scaling::BlockPairs | Scaling::ChannelsOrBlocks => 4,
            },
            group_shift: kernel.run.ilog2(),
            has_addends: kernel.method == Method::Precise && format.scaling == Scaling::Groups,
            has_zero_points: format.scaling == Scaling::Groups,
            ..Record::default()
        };
        let traffic = Traffic::new((machine, kernel.x), [m, top_k, experts], Offers::default(), None);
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
            tile_tokens: traffic.tile_tokens,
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
