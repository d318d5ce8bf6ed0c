//! Ranks Hopper plans, so that an untuned layer gets a good one.
//!
//! The terms are the things that can hold a product up. A cost is only roughly a time: the coefficients are fitted
//! to lose as little as possible against each product's fastest plan, and what all plans share is left out.

use lowbit_kernels::catalog::{Method, Product, formats};
use lowbit_kernels::layout::{Format, Input, Order, STEP_X_BYTES, Scaling, TILE_ROWS};
use lowbit_kernels::params::{Number, TileClass, defers_stores};

use super::plan::Plan;
use crate::backend::balance;
use crate::backend::coefficients::{Coefficients, coefficients, soft_max, when};
use crate::backend::task::{Request, Task};

/// An H100's clock under load. It only sets the unit of the coefficients that count cycles.
const CYCLES_PER_US: f64 = 1750.0;

/// An H100's memory, which bounds the quantiser that follows a product.
const MEMORY_BYTES_PER_US: f64 = 3e6;
/// The most tokens that count as few.
const FEW_TOKENS: u32 = 16;
/// The most tokens of any tile.
const WIDEST_TILE: u32 = 256;
/// About the error of a small layer's cost.
const UNTIMED_MARGIN: f64 = 1.15;

/// The back end, as three tables of the same costs. Different things hold up the products of each, so that one fit would serve none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hopper {
    /// For up to 16 tokens of each expert. What matters is how a launch overlaps its neighbours.
    pub few: Costs,
    /// For more, with W8A8 or 16-bit weights that need no expanding. What matters is how fast they arrive.
    pub direct: Costs,
    /// For the others. What matters is the inner loop's arithmetic.
    pub many: Costs,
}

impl Hopper {
    /// A tile more than this many times narrower than the tokens, or than the widest tile, takes too long for the fit to time.
    pub const HOPELESS: u32 = 5;

    /// The table that costs a task's plans, and its name.
    pub fn table(&self, task: &Task) -> (&'static str, &Costs) {
        if task.expert_tokens() <= FEW_TOKENS {
            ("few", &self.few)
        } else if is_direct(task.shape.format, task.request.x) {
            ("direct", &self.direct)
        } else {
            ("many", &self.many)
        }
    }

    pub(super) fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let cost = self.table(task).1.predict(task, plan);
        // The fit seldom sees such a tile, so it has to win clearly.
        let is_hopeless = Self::HOPELESS * plan.choice.product.tokens < task.expert_tokens().min(WIDEST_TILE);
        if is_hopeless { UNTIMED_MARGIN * cost } else { cost }
    }
}

impl Coefficients for Hopper {
    fn named(&mut self) -> Vec<(&'static str, &mut f64)> {
        [&mut self.few, &mut self.direct, &mut self.many].into_iter().flat_map(Costs::named).collect()
    }
}

coefficients! {
    /// One table. Cycles are those of one warpgroup for one step, unless they say otherwise.
    Costs {
        /// The tensor cores' cycles for each token.
        tensor_cycles,
        /// The same with 2:4 sparsity.
        sparse_tensor_cycles,
        /// Expanding codes to bytes, or only loading weights that need no expanding.
        expand_bytes_cycles,
        /// Expanding codes to 16 bits, and scaling each group's sum.
        summed_cycles,
        /// More of that for each group that ends within a step.
        short_group_cycles,
        /// Expanding and scaling codes in 16 bits.
        native_cycles,
        /// The same by two bf16 for each f16.
        split_cycles,
        /// Expanding and scaling codes in f32.
        precise_cycles,
        /// Promoting one token's sums.
        promoted_cycles,
        /// Promoting and scaling one token's sums.
        block_scaled_cycles,
        /// The same with x as the A operand.
        swapped_cycles,
        /// More of the tensor cores' cycles for each token and each row tile that such a block lacks of a pair. It reads x for few rows.
        single_cycles,
        /// From a step's last product to the next one's first, in a tile that does not wait ahead.
        turnaround_cycles,
        /// The same in any tile whose codes expand in registers.
        expanding_turnaround_cycles,
        /// From asking for a stage to its arrival.
        load_cycles,
        /// What one SM can take in, even by multicast.
        sm_bytes_per_cycle,
        /// How sharply the slowest of those sets a step's time.
        step_power,
        /// What a tile takes after its last step.
        epilogue_cycles,
        /// More of that for each token, unless the stores go behind the next tile.
        store_cycles,
        /// The same where they do, for the arithmetic that is left.
        deferred_cycles,
        /// More between two tiles that have half a row tile, and so cannot stage their outputs.
        unstaged_cycles,
        /// The share that clusters of more than two slices add to an SM's time.
        many_slices_share,
        /// The share that those add to a block of more than two row tiles, whose inboxes leave a short ring.
        short_ring_share,
        /// L2's bandwidth.
        l2_bytes_per_us,
        /// What a byte of x counts as there. Many blocks ask for the same lines at once.
        x_share,
        /// More of that where every block reads the same x at the same time.
        hot_x_share,
        /// How far clusters that leave SMs idle are as slow as if they filled them. They crowd into some of the card's GPCs.
        packed_share,
        /// How sharply the slower of the SMs and L2 sets the time.
        power,
        /// Adding up the sums of one slot.
        slot_us,
        /// Starting a later round of blocks.
        round_us,
        /// The same beside another block of whole, dense weights, which alone can take the SM's share of memory meanwhile.
        hidden_round_us,
        /// Exchanging one row tile's sums of one token with other blocks.
        slice_token_us,
        /// More of that for each such row that leaves an SM.
        sent_token_us,
        /// Each other block to wait for, where blocks share an SM and so end at different times.
        doubled_slice_us,
        /// Adding up one token's turns.
        turn_token_us,
        /// A start that has to wait, because the kernel ahead fills each SM.
        full_start_us,
        /// More of that with one block on an SM.
        lone_start_us,
        /// Starting each of a block's warpgroups.
        warpgroup_us,
        /// Finding a block's place in the routing table, for each expert. Each block reads it from the start.
        expert_us,
        /// Each byte of weights, times the square of how unevenly the SMs are filled. An SM with two blocks gets no
        /// more of the memory's bandwidth than an SM with one.
        crowded_byte_us,
        /// One warpgroup quantising an element of x.
        resident_element_us,
        /// Launching the prologue instead.
        prologue_us,
        /// The prologue quantising a column of x.
        prologue_column_us,
        /// The weights that could arrive during a prologue that every choice needs.
        early_bytes,
        /// With a few tokens, each of those for which the rings have no room.
        late_byte_us,
        /// Each doubling of the turns then.
        late_turn_us,
        /// Keeping two blocks that share x in step.
        sharing_us,
        /// The same for four.
        four_sharing_us,
        /// Waiting for one other block's sums in a balanced schedule.
        giver_us,
        /// Leaving a byte of sums in L2, or fetching one.
        handover_byte_us,
    }
}

/// How a plan's tiles fall on the SMs.
struct Waves {
    tiles: u64,
    /// The clusters that run at once with a block on each SM.
    room: u64,
    /// The blocks that share an SM.
    together: u64,
    /// How often an SM starts on new tiles. A stint counts as its share of one.
    rounds: f64,
}

impl Waves {
    fn of(task: &Task, plan: &Plan) -> Self {
        let tiles = task.likely_token_tiles(plan.choice.product.tokens) * u64::from(plan.split.row_sets);
        let room = u64::from(task.machine.clusters(plan.split.cluster()));
        let waves = tiles.div_ceil(room);
        // Blocks that take tile after tile have an SM each. The others share one if they fit.
        let together = if plan.split.slots() > 1 { waves.min(plan.choice.occupancy.into()) } else { 1 };
        let split = &plan.split;
        let rounds = match plan.choice.balanced {
            true => {
                f64::from(split.whole_tiles / split.clusters)
                    + f64::from(2 * split.stint_pairs.value) / f64::from(task.shape.steps)
            }
            false => waves.div_ceil(together) as f64,
        };
        Self { tiles, room, together, rounds }
    }

    /// How much more the busiest SM has than the mean, as a share of that.
    fn unevenness(&self) -> f64 {
        self.tiles.next_multiple_of(self.room) as f64 / self.tiles as f64 - 1.0
    }
}

/// A block's rows, in row tiles.
fn block_tiles(plan: &Plan) -> f64 {
    f64::from(plan.choice.rows()) / f64::from(TILE_ROWS)
}

/// Whether these are W8A8 weights, or 16-bit ones of x's type, which wgmma can read as they lie.
fn is_direct(format: Format, x: Number) -> bool {
    let converts =
        [(formats::PLAIN_F16, Number::Bf16), (formats::PLAIN_BF16, Number::F16)].contains(&(format, x));
    format.coding.order == Order::Matrices && !converts
}

/// Whether a warpgroup starts each step before the last has ended, so that one alone can keep the tensor cores busy.
fn overlaps_steps(Plan { choice, .. }: &Plan) -> bool {
    let Product { format, x, method, .. } = *choice.product;
    let is_fast_and_dense = method == Method::Fast && format.coding.order == Order::Rows;
    choice.class().is_wide() && (is_direct(format, x) || is_fast_and_dense)
}

impl Costs {
    fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let (waves, split) = (Waves::of(task, plan), &plan.split);
        let total = soft_max(self.power, &[self.sm_us(task, plan, &waves), self.l2_us(task, plan, &waves)])
            + self.reduction_us(plan, &waves)
            + self.handover_us(plan)
            + self.start_us(plan, &waves)
            + self.routing_us(task, plan, &waves)
            + self.quantizing_us(task, plan)
            + self.scaling_y_us(task, plan)
            + self.late_us(task, plan, &waves)
            + when(
                waves.together > 1,
                self.crowded_byte_us * task.weight_bytes() * waves.unevenness().powi(2),
            )
            + when(split.share_shift == 1, self.sharing_us)
            + when(split.share_shift > 1, self.four_sharing_us);
        let has_short_ring = split.row_tiles > 2 && split.k_blocks > 2 && !plan.choice.is_swapped();
        total * (1.0 + when(has_short_ring, self.short_ring_share))
    }

    fn sm_us(&self, task: &Task, plan: &Plan, waves: &Waves) -> f64 {
        let split = &plan.split;
        let steps = f64::from(plan.slice_steps.next_multiple_of(split.stage_steps));
        let ring_wraps =
            waves.rounds * f64::from(plan.slice_steps) > f64::from(split.stages * split.stage_steps);
        let round_cycles = |row_tiles: f64| {
            let sm_row_tiles = waves.together as f64 * row_tiles;
            let x_bytes = f64::from(plan.choice.product.tokens.min(task.expert_tokens()) * STEP_X_BYTES);
            let sm_bytes =
                sm_row_tiles * f64::from(task.shape.format.step_bytes()) + waves.together as f64 * x_bytes;
            steps * self.step_cycles(plan, [sm_row_tiles, sm_bytes], ring_wraps)
        };
        let is_cut = !plan.choice.balanced && u64::from(split.whole_tiles) < waves.tiles;
        let last_row_tiles = if is_cut { 1.0 } else { block_tiles(plan) };
        let cycles = (waves.rounds - 1.0) * round_cycles(block_tiles(plan))
            + round_cycles(last_row_tiles)
            + waves.rounds.ceil() * self.epilogue_cycles(plan)
            + (waves.rounds.ceil() - 1.0) * self.unstaged_cycles(plan);
        cycles / CYCLES_PER_US * (1.0 + when(split.k_blocks > 2, self.many_slices_share))
    }

    /// The time that each step of K takes a block, when its SM has `row_tiles` in all, and takes in `bytes` for them.
    fn step_cycles(&self, plan: &Plan, [row_tiles, bytes]: [f64; 2], ring_wraps: bool) -> f64 {
        let (product, split) = (plan.choice.product, &plan.split);
        let tokens = f64::from(product.tokens);
        let class = plan.choice.class();
        let unhidden_turnaround = when(!class.is_wide(), self.turnaround_cycles);
        let (token_cycles, turnaround) = match product.format.coding.order {
            Order::Matrices if product.tokens <= FEW_TOKENS => {
                (self.tensor_cycles, self.expanding_turnaround_cycles)
            }
            Order::Fragments => (self.tensor_cycles, self.expanding_turnaround_cycles),
            Order::Matrices | Order::Rows => (self.tensor_cycles, unhidden_turnaround),
            Order::SparseRows => (self.sparse_tensor_cycles, unhidden_turnaround),
        };
        let lacking = when(plan.choice.is_swapped(), (2.0 / block_tiles(plan) - 1.0).max(0.0));
        let tensor = tokens * (token_cycles + lacking * self.single_cycles);
        let arithmetic = match (product.method, product.format.x) {
            (Method::Native, _) if product.format.scaling == Scaling::BlockPairs => self.native_cycles,
            (Method::Native, _) if product.format.is_as_wide_as_x() => {
                when(class.is_narrow(), self.expand_bytes_cycles)
            }
            (Method::Native, Input::Quantized(_)) => self.expand_bytes_cycles,
            (Method::Native, Input::Half) => self.native_cycles,
            (Method::Summed, Input::Quantized(_)) => self.native_cycles + tokens * self.promoted_cycles,
            (Method::Summed, Input::Half) => {
                let groups = product.format.step_k().checked_div(product.run).unwrap_or(0);
                self.summed_cycles + self.short_group_cycles * f64::from(groups)
            }
            (Method::Split, _) => self.split_cycles,
            (Method::Precise, _) => self.precise_cycles,
            (Method::Fast, _) => 0.0,
            (Method::Promoted, _) => tokens * self.promoted_cycles,
            (Method::BlockScaled, _) => tokens * self.block_scaled_cycles,
            (
                Method::SingleSwapped
                | Method::ThreeHalvesSwapped
                | Method::Swapped
                | Method::FiveHalvesSwapped
                | Method::TripleSwapped
                | Method::DoubleSwapped,
                _,
            ) => tokens * self.swapped_cycles,
        };
        let share = block_tiles(plan) / f64::from(split.warpgroups);
        let one_warpgroup = when(!overlaps_steps(plan), (turnaround + tensor + arithmetic) * share);
        let steps_in_flight = f64::from((split.stages - 1).max(1) * split.stage_steps);
        let loading = when(ring_wraps, self.load_cycles / steps_in_flight);
        soft_max(
            self.step_power,
            &[
                row_tiles * tensor,
                row_tiles * arithmetic,
                one_warpgroup,
                loading,
                bytes / self.sm_bytes_per_cycle,
            ],
        )
    }

    fn epilogue_cycles(&self, plan: &Plan) -> f64 {
        let product = plan.choice.product;
        let defers = defers_stores(product.format, product.method, product.tokens);
        let column_cycles = if defers { self.deferred_cycles } else { self.store_cycles };
        self.epilogue_cycles + column_cycles * f64::from(plan.choice.warpgroup_columns())
    }

    fn unstaged_cycles(&self, Plan { choice, .. }: &Plan) -> f64 {
        let has_half = choice.product.method.odd_halves().is_some();
        when(has_half, self.unstaged_cycles * f64::from(choice.warpgroup_columns()))
    }

    fn l2_us(&self, task: &Task, plan: &Plan, waves: &Waves) -> f64 {
        let (choice, split, shape) = (plan.choice, &plan.split, &task.shape);
        let x_bytes = f64::from(choice.product.tokens.min(task.expert_tokens()) * STEP_X_BYTES);
        let code_bytes = f64::from(choice.code_bytes() << choice.share_shift);
        let is_hot = waves.tiles == u64::from(split.row_sets) && split.k_blocks == 1;
        let x_share = when(!choice.quantizes, self.x_share + when(is_hot, self.hot_x_share));
        let bytes = waves.tiles as f64 * f64::from(shape.steps) * (code_bytes + x_share * x_bytes);

        let places = waves.room * waves.together;
        let filled = if choice.balanced { split.clusters.into() } else { waves.tiles.min(places) };
        let packing = when(split.cluster() > 1, self.packed_share * (places as f64 / filled as f64 - 1.0));
        bytes / self.l2_bytes_per_us * (1.0 + packing)
    }

    fn reduction_us(&self, plan: &Plan, waves: &Waves) -> f64 {
        let (split, tokens) = (&plan.split, f64::from(plan.choice.product.tokens));
        let format = plan.choice.product.format;
        let is_hidden =
            waves.together > 1 && format.is_as_wide_as_x() && format.coding.order != Order::SparseRows;
        let round_us = if is_hidden { self.hidden_round_us } else { self.round_us };
        let (tile_tokens, others) = (tokens * block_tiles(plan), f64::from(split.k_blocks - 1));
        let sent = waves.together as f64 * tile_tokens * others / f64::from(split.k_blocks);
        when(split.slots() > 1, self.slot_us * f64::from(split.slots()) + round_us * (waves.rounds - 1.0))
            + when(split.k_blocks > 1, self.slice_token_us * tile_tokens + self.sent_token_us * sent)
            + when(waves.together > 1, self.doubled_slice_us * others)
            + when(split.k_shift > 0, self.turn_token_us * tokens)
    }

    fn handover_us(&self, plan: &Plan) -> f64 {
        let givers = f64::from(balance::most_givers(&plan.split));
        // A block leaves its own sums and fetches each giver's, and L2 later writes its own to memory.
        let bytes = (givers + 2.0) * f64::from(plan.choice.sums_bytes());
        when(plan.choice.balanced, (givers + 1.0) * self.giver_us + self.handover_byte_us * bytes)
    }

    fn start_us(&self, plan: &Plan, waves: &Waves) -> f64 {
        let occupancy = plan.choice.occupancy;
        when(u64::from(occupancy) == waves.together, self.full_start_us)
            + when(occupancy == 1, self.lone_start_us)
            + self.warpgroup_us * f64::from(plan.split.warpgroups)
    }

    /// Blocks that divide K take one tile each, so every round of them reads the table again.
    fn routing_us(&self, task: &Task, plan: &Plan, waves: &Waves) -> f64 {
        let readings = if plan.split.slots() > 1 { waves.rounds } else { 1.0 };
        when(task.request.routed, self.expert_us * f64::from(task.shape.experts) * readings)
    }

    /// A prologue leaves memory idle, unless the product's rings take its weights meanwhile.
    fn late_us(
        &self,
        task: &Task,
        Plan { choice, split, slice_steps, paced_stages, .. }: &Plan,
        waves: &Waves,
    ) -> f64 {
        let blocks = waves.tiles.min(waves.room * waves.together) * u64::from(split.cluster());
        let steps = (paced_stages * split.stage_steps).min(*slice_steps);
        let loaded = blocks as f64 * f64::from(steps * choice.code_bytes());
        let late = (task.weight_bytes().min(self.early_bytes) - loaded).max(0.0);
        let Request { m, needs_quantizing, may_quantize, routed, .. } = task.request;
        let applies = needs_quantizing && !may_quantize && !routed && TileClass::of(m).is_narrow();
        when(applies, self.late_byte_us * late + self.late_turn_us * f64::from(split.k_shift))
    }

    /// A quantiser after the product reads two bytes of each output, and writes one.
    fn scaling_y_us(&self, task: &Task, plan: &Plan) -> f64 {
        let outputs = f64::from(task.request.m) * f64::from(task.shape.row_tiles * TILE_ROWS / 2);
        when(
            task.request.may_scale_y && !plan.choice.scales_y,
            self.prologue_us + 3.0 * outputs / MEMORY_BYTES_PER_US,
        )
    }

    fn quantizing_us(&self, task: &Task, plan: &Plan) -> f64 {
        let k = f64::from(task.shape.steps * task.shape.format.step_k());
        if plan.choice.quantizes {
            self.resident_element_us * f64::from(task.request.m) * k / f64::from(plan.split.warpgroups)
        } else {
            when(task.request.may_quantize, self.prologue_us + self.prologue_column_us * k)
        }
    }
}
