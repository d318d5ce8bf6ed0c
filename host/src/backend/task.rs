//! What the choice of a kernel for packed weights depends on.

use lowbit_formats::pack::Packed;
use lowbit_kernels::catalog::{Method, PRODUCTS, Product, formats};
use lowbit_kernels::layout::{Accumulator, Format, Record, Scaling, TILE_ROWS};
use lowbit_kernels::params::{MOST_BLOCKS, Number, TileClass};

use super::machine::Machine;

/// The form of the record that stands in where x has block scales and the weights have none.
pub(super) const UNIT_RECORD: Record = Record {
    float_bytes: 4,
    group_shift: Record::PER_CHANNEL,
    has_addends: false,
    has_zero_points: false,
    exact_in_bf16: true,
    uniform_scales: true,
};

/// The base-2 logarithm of the columns that [`Method::Summed`] adds up before it scales.
const SUMMED_GROUP_SHIFT: u32 = 7;

/// With a fixed order of sums, a layer of up to this many row tiles halves K, or a few tokens would leave SMs idle.
/// It is no count of any card's SMs, so that cards with the same kernels agree.
const MOST_HALVED_TILES: u32 = 128;
/// With fewer steps than this, many tokens lose more by that than a few gain.
const LEAST_HALVED_STEPS: u32 = 32;

/// The size and form of a layer's packed weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// How the weights are coded, and what they multiply.
    pub format: Format,
    /// The form of their scales.
    pub record: Record,
    /// Experts; 1 for a plain layer.
    pub experts: u32,
    /// Whether up and gate are interleaved.
    pub gated: bool,
    /// The row tiles of each expert.
    pub row_tiles: u32,
    /// The steps of each row tile.
    pub steps: u32,
}

impl Shape {
    pub(super) fn of(packed: &Packed) -> Self {
        let &Packed { format, record, experts, gated, row_tiles, steps, .. } = packed;
        Self { format, record, experts, gated, row_tiles, steps }
    }

    /// The arithmetic that x of this type needs, with block scales or without. FP8's sums may be `fast`.
    pub(super) fn method(&self, x: Number, block_scales: bool, fast: bool) -> Method {
        let Shape { format, record, .. } = *self;
        match (format.scaling, format.accumulator) {
            (Scaling::Groups, Accumulator::Short) => Method::Summed,
            (Scaling::Groups, Accumulator::F32 | Accumulator::I32 { .. }) => {
                let exact_in_x = record.float_bytes == 2 && (x == Number::F16 || record.exact_in_bf16);
                if exact_in_x { Method::Native } else { Method::Precise }
            }
            (Scaling::BlockPairs, _) => Method::Native,
            (Scaling::SubBlocks(_), _) => Method::Precise,
            (Scaling::ChannelsOrBlocks, _) if block_scales || record.float_bytes != 0 => Method::BlockScaled,
            (Scaling::Channels | Scaling::ChannelsOrBlocks, Accumulator::Short) => {
                if fast {
                    Method::Fast
                } else {
                    Method::Promoted
                }
            }
            (Scaling::Channels | Scaling::ChannelsOrBlocks, Accumulator::F32 | Accumulator::I32 { .. }) => {
                Method::Native
            }
        }
    }
}

/// What varies from one call of a layer to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// Tokens.
    pub m: u32,
    /// The type of x as the tensor cores take it.
    pub x: Number,
    /// The kind of arithmetic that the layer needs. A kernel may do better.
    pub method: Method,
    /// Whether x has yet to be quantised, by a prologue or by the product.
    pub needs_quantizing: bool,
    /// Whether the product could quantise x itself.
    pub may_quantize: bool,
    /// Whether the layer has a norm that the product could apply itself. After a prologue, a norm changes no choice.
    pub may_normalize: bool,
    /// Whether the weights have an order of columns in which the product could gather x itself.
    pub may_gather: bool,
    /// Whether y has block scales, which the product could find itself. Otherwise it writes bf16, for a quantiser.
    pub may_scale_y: bool,
    /// Whether the product's y has one byte an element, and no block scales.
    pub byte_output: bool,
    /// Whether a table on the device says where each expert's tokens are.
    pub routed: bool,
    /// Whether every choice, at every M, must give a token the same bits.
    pub batch_invariant: bool,
}

impl Request {
    /// One whose x is ready, with no options.
    pub fn plain(m: u32, x: Number, method: Method) -> Self {
        Self {
            m,
            x,
            method,
            needs_quantizing: false,
            may_quantize: false,
            may_normalize: false,
            may_gather: false,
            may_scale_y: false,
            byte_output: false,
            routed: false,
            batch_invariant: false,
        }
    }

    /// The request that this one takes its choice from.
    pub fn rounded(self) -> Self {
        Self { m: round_tokens(self.m), ..self }
    }
}

/// Rounding M up keeps the choices few enough to remember, and by little enough that the same tile suits both.
fn round_tokens(m: u32) -> u32 {
    let unit = match m {
        0..=8 => 1,
        9..=128 => 8,
        129..=1024 => 16,
        m => m.next_power_of_two() / 64,
    };
    m.next_multiple_of(unit)
}

/// The fewest tokens of each run of M that takes one choice, up to `max_m`.
pub(super) fn token_counts_up_to(max_m: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1), |&m| Some(round_tokens(m) + 1)).take_while(move |&m| m <= max_m)
}

/// One product to plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// Where it runs.
    pub machine: Machine,
    /// The layer.
    pub shape: Shape,
    /// The call.
    pub request: Request,
}

impl Task {
    /// The same with [`Request::rounded`].
    pub fn rounded(&self) -> Self {
        Self { request: self.request.rounded(), ..*self }
    }

    /// The form of the records as the kernel reads them.
    pub fn record(&self) -> Record {
        if self.shape.record.float_bytes == 0 { UNIT_RECORD } else { self.shape.record }
    }

    /// The kernels that give a right result, up to the narrowest tile that holds an expert's tokens. The swapped ones are counted
    /// apart, since their tiles come in coarser steps.
    pub fn products(&self) -> impl Iterator<Item = &'static Product> + use<> {
        let (task, tokens) = (*self, self.expert_tokens());
        let products = self.every_product();
        let kind = |product: &Product| usize::from(product.method.swapped_row_tiles().is_some());
        let mut widest = [u32::MAX; 2];
        for product in products.clone().filter(|product| product.tokens >= tokens) {
            widest[kind(product)] = widest[kind(product)].min(product.tokens);
        }
        products.filter(move |product| {
            product.tokens <= widest[kind(product)]
                || task.request.may_scale_y && product.method == Method::DoubleSwapped
        })
    }

    /// The kernels that give a right result, at any width.
    pub fn every_product(&self) -> impl Iterator<Item = &'static Product> + Clone + use<> {
        let task = *self;
        PRODUCTS.iter().filter(move |product| task.accepts(product))
    }

    fn accepts(&self, product: &Product) -> bool {
        product.skeleton == self.machine.skeleton
            && self.machine.runs(product)
            && product.x == self.request.x
            && self.is_served_by(product)
            && product.format == self.shape.format
            && (self.fixed_parts().is_none() || self.has_the_wanted_arithmetic(product))
    }

    /// At any width, a method makes the same sums in the same order.
    fn has_the_wanted_arithmetic(&self, product: &Product) -> bool {
        let wanted = self.request.method;
        product.method == wanted
            || product.method.swapped_row_tiles().is_some() && wanted == Method::BlockScaled
            // With int4, both round the exact weight once.
            || (product.method, wanted, product.format) == (Method::Split, Method::Precise, formats::INT4)
    }

    /// The parts into which K must be divided, where that may not vary. Two are the most, since only then does it not
    /// matter who adds them. Integer sums are exact, so any division will do.
    pub fn fixed_parts(&self) -> Option<u32> {
        let Shape { format, experts, row_tiles, steps, .. } = self.shape;
        let is_halved = experts == 1 && row_tiles <= MOST_HALVED_TILES && steps >= LEAST_HALVED_STEPS;
        match format.accumulator {
            Accumulator::I32 { .. } => None,
            Accumulator::F32 | Accumulator::Short => {
                self.request.batch_invariant.then_some(1 + u32::from(is_halved))
            }
        }
    }

    fn is_served_by(&self, product: &Product) -> bool {
        let (record, wanted) = (self.record(), self.request.method);
        match product.method {
            Method::Summed if matches!(product.format.scaling, Scaling::SubBlocks(_)) => true,
            Method::Summed if product.run != 0 => {
                record.group_shift == product.run.ilog2() && record.float_bytes == 2 && !record.has_addends
            }
            Method::Summed => record.group_shift >= SUMMED_GROUP_SHIFT && !record.has_addends,
            Method::SingleSwapped
            | Method::ThreeHalvesSwapped
            | Method::Swapped
            | Method::FiveHalvesSwapped
            | Method::TripleSwapped
            | Method::DoubleSwapped => {
                let scales_y = self.request.may_scale_y && product.method == Method::DoubleSwapped;
                wanted == Method::BlockScaled
                    && record.uniform_scales
                    && product.method.swapped_row_tiles().is_some_and(|tiles| {
                        product.method.straddles_pairs() || self.shape.row_tiles.is_multiple_of(tiles)
                    })
                    && (scales_y || !TileClass::of(self.expert_tokens()).is_narrow())
            }
            // Promotion costs a narrow tile nothing, so it has no fast kernel.
            Method::Promoted => {
                wanted == Method::Promoted
                    || wanted == Method::Fast && TileClass::of(product.tokens).is_narrow()
            }
            Method::Precise if matches!(product.format.accumulator, Accumulator::I32 { .. }) => true,
            Method::Split => wanted == Method::Precise && record.float_bytes == 2 && !record.has_addends,
            Method::Native | Method::Precise | Method::Fast | Method::BlockScaled => product.method == wanted,
        }
    }

    /// Whether no sum of a kernel overflows when this many warpgroups, or warps, divide K.
    pub fn sums_fit(&self, product: &Product, slots: u32) -> bool {
        // Turns can differ by a burst, which is at most two steps.
        let slot_steps = self.shape.steps.div_ceil(slots) + 4;
        match self.shape.format.accumulator {
            Accumulator::I32 { .. } if product.method == Method::Precise => true,
            Accumulator::I32 { most_k } => slot_steps * self.shape.format.step_k() <= most_k,
            Accumulator::F32 | Accumulator::Short => true,
        }
    }

    /// The experts that are likely to have tokens.
    pub fn busy_experts(&self) -> u32 {
        self.shape.experts.min(self.request.m)
    }

    /// The tokens of each of them, if they are spread evenly.
    pub fn expert_tokens(&self) -> u32 {
        self.request.m.div_ceil(self.busy_experts())
    }

    /// The token tiles of all experts, if they are spread evenly.
    pub fn likely_token_tiles(&self, tokens: u32) -> u64 {
        u64::from(self.busy_experts()) * u64::from(self.expert_tokens().div_ceil(tokens))
    }

    /// The most token tiles that any routing gives.
    pub fn most_token_tiles(&self, tokens: u32) -> u64 {
        u64::from((self.request.m - self.busy_experts()) / tokens + self.busy_experts())
    }

    /// The bytes of one token's outputs from one row tile.
    pub fn output_row_bytes(&self) -> u32 {
        (TILE_ROWS >> u32::from(self.shape.gated)) << u32::from(!self.request.byte_output)
    }

    /// The bytes of the codes that the call is likely to read.
    pub fn weight_bytes(&self) -> f64 {
        let steps =
            f64::from(self.busy_experts()) * f64::from(self.shape.row_tiles) * f64::from(self.shape.steps);
        steps * f64::from(self.shape.format.step_bytes())
    }
}

/// This many blocks, if a product's grid can have them.
pub(super) fn checked_blocks(blocks: u64) -> Option<u32> {
    u32::try_from(blocks).ok().filter(|&blocks| blocks <= MOST_BLOCKS)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_listed_token_counts_take_the_choices_of_all_others() {
        for max_m in [1, 9, 300, 5000] {
            let all: BTreeSet<u32> = (1..=max_m).map(round_tokens).collect();
            assert!(token_counts_up_to(max_m).map(round_tokens).eq(all), "up to {max_m}");
        }
    }
}
