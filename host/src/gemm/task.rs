//! What the choice of a kernel depends on.

use lowbit_kernels::catalog::{Method, PRODUCTS, Product};
use lowbit_kernels::layout::{Codes, Record, TILE_ROWS};
use lowbit_kernels::params::{Number, PREPARE_THREADS};

use super::prepare;
use crate::Result;
use crate::gpu::{Gpu, LaunchConfig};

/// What planning needs to know of a card.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub hopper: bool,
    pub sm_count: u32,
    pub shared_bytes_per_block: u32,
    pub shared_bytes_per_sm: u32,
    pub emulated: bool,
    /// Whether every kernel must order its accesses in a way that racecheck can follow.
    pub racecheck: bool,
    /// For each size from 1, the clusters that run at once with a block on each SM. A cluster stays within
    /// one group of SMs, so larger ones leave some idle.
    clusters: [u32; MOST_CLUSTER_BLOCKS as usize],
}

/// The largest cluster that every Hopper card takes.
pub const MOST_CLUSTER_BLOCKS: u32 = 8;

impl Machine {
    pub fn of(gpu: &Gpu) -> Result<Self> {
        let facts = gpu.facts();
        let mut clusters = [facts.sm_count; MOST_CLUSTER_BLOCKS as usize];
        if gpu.is_hopper() {
            // Any kernel will do, and this is the smallest.
            let kernel = gpu.kernel(prepare::gather_kernel(gpu))?;
            for (cluster, count) in (1..).zip(&mut clusters).skip(1) {
                let shared_bytes = facts.shared_bytes_per_block;
                let config = LaunchConfig {
                    grid: [cluster, 1, 1],
                    block: PREPARE_THREADS,
                    cluster,
                    shared_bytes,
                    dependent: false,
                };
                *count = gpu.max_active_clusters(kernel, &config)?;
            }
        }
        Ok(Self {
            hopper: gpu.is_hopper(),
            sm_count: facts.sm_count,
            shared_bytes_per_block: facts.shared_bytes_per_block,
            shared_bytes_per_sm: facts.shared_bytes_per_sm,
            emulated: facts.emulated,
            racecheck: std::env::var_os("LOWBIT_RACECHECK").is_some_and(|value| value == "1"),
            clusters,
        })
    }

    /// The clusters of this many blocks that run at once with a block on each SM.
    pub fn clusters(&self, blocks: u32) -> u32 {
        self.clusters[blocks as usize - 1]
    }
}

/// The size and form of a layer's packed weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub codes: Codes,
    pub record: Record,
    pub experts: u32,
    pub gated: bool,
    pub row_tiles: u32,
    pub steps: u32,
}

/// What varies from one call of a layer to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub m: u32,
    /// The type of x as the product takes it.
    pub x: Number,
    /// The kind of arithmetic that the layer needs. A kernel may do better.
    pub method: Method,
    /// Whether the product could quantise x itself.
    pub may_quantize: bool,
    /// Whether y has one byte an element.
    pub byte_output: bool,
    /// Whether a table on the device says where each expert's tokens are.
    pub routed: bool,
}

impl Request {
    /// How many bits [`Self::to_bits`] fills.
    pub const BITS: u32 = 33;

    /// The request that this one takes its choice from. Rounding M up keeps the choices few enough to remember,
    /// and by little enough that the same tile suits both.
    pub fn rounded(self) -> Self {
        let unit = match self.m {
            0..=8 => 1,
            9..=64 => 8,
            65..=512 => 32,
            513..=1024 => 64,
            m => (m.next_power_of_two() / 32).max(128),
        };
        Self { m: self.m.next_multiple_of(unit), ..self }
    }

    /// A number that no other request has. It is never zero, since M is not.
    pub fn to_bits(self) -> u64 {
        let flags = [self.may_quantize, self.byte_output, self.routed];
        let kind = flags
            .into_iter()
            .fold((self.method as u64) << 2 | self.x as u64, |bits, flag| bits << 1 | u64::from(flag));
        u64::from(self.m) << 8 | kind
    }
}

/// One product to plan.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub machine: Machine,
    pub shape: Shape,
    pub request: Request,
}

impl Task {
    /// The kernels that give a right result, with their places in the catalogue, up to the narrowest tile
    /// that holds `tokens`.
    pub fn products_up_to(&self, tokens: u32) -> impl Iterator<Item = (usize, &'static Product)> + use<> {
        let task = *self;
        let products = PRODUCTS.iter().enumerate().filter(move |(_, product)| task.accepts(product));
        let widest = products.clone().map(|(_, product)| product.tokens).filter(|&tile| tile >= tokens).min();
        products.filter(move |(_, product)| widest.is_none_or(|tile| product.tokens <= tile))
    }

    pub fn accepts(&self, product: &Product) -> bool {
        let (record, wanted) = (&self.shape.record, self.request.method);
        let method_serves = match product.method {
            Method::Summed => record.group_shift >= 7 && !record.has_addends,
            Method::Swapped => {
                wanted == Method::BlockScaled
                    && record.uniform_scales
                    && self.shape.row_tiles.is_multiple_of(2)
            }
            // Below 64 tokens promotion costs nothing, so there is no fast kernel.
            Method::Promoted => wanted == Method::Promoted || wanted == Method::Fast && product.tokens < 64,
            method => method == wanted,
        };
        (product.hopper, product.codes, product.x) == (self.machine.hopper, self.shape.codes, self.request.x)
            && method_serves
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
}
