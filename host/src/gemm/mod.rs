//! A layer on a GPU: its packed weights, and the kernels that one call of it takes.

mod choice;
mod cost;
mod launch;
mod plan;
mod planner;
mod prepare;
mod shared;
mod task;
pub(crate) mod tune;

use lowbit_formats::op::Accumulation;
use lowbit_formats::{ActivationScaling, DType, Weights, pack};
use lowbit_kernels::catalog::{Method, formats};
use lowbit_kernels::layout::{Codes, Record, STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{
    GatherParams, Matrix, Number, Output, Packed, Problem, RESIDENT_TOKENS, Routing, SCALE_BLOCK, Scales,
    ZERO_COLUMN,
};

pub use self::choice::Choice;
use self::planner::Planner;
pub(crate) use self::prepare::quantize;
use self::prepare::{Queue, matrix, number};
use self::task::{Machine, Request, Shape};
use crate::Result;
use crate::call::{Call, Options, ScalesAt};
use crate::gpu::{Allocation, Gpu};

const _: () = assert!(pack::PADDING == ZERO_COLUMN);

/// The most elements of x that every block of a product quantises for itself. Past it, a launch is cheaper.
const MOST_RESIDENT_ELEMENTS: u32 = 1 << 16;

/// The form of the record that stands in where x has block scales and the weights have none.
const UNIT_RECORD: Record = Record {
    float_bytes: 4,
    group_shift: Record::PER_CHANNEL,
    has_addends: false,
    has_zero_points: false,
    exact_in_bf16: true,
    uniform_scales: true,
};

/// A layer's weights on a card.
pub(crate) struct DeviceLayer {
    gpu: Gpu,
    shape: Shape,
    planner: Planner,
    n: u32,
    k: u32,
    /// The columns of x as the product reads it, which a gather can make more than K.
    packed_k: u32,
    codes: Allocation,
    records: Allocation,
    channels: Allocation,
    gather: Allocation,
    act_scale: Allocation,
    /// A record of ones, for whichever of the weights and x has no block scales when the other has.
    ones: Allocation,
}

impl DeviceLayer {
    pub fn new(gpu: &Gpu, up: &[Weights], gate: Option<&[Weights]>) -> Result<Self> {
        let packed = pack::pack(up, gate)?;
        let pack::Packed { format, record, experts, gated, row_tiles, steps, .. } = packed;
        let codes = match format {
            formats::INT4 => Codes::Int4,
            formats::INT8 => Codes::Int8,
            formats::TERNARY => Codes::Ternary,
            formats::FP8 => Codes::Fp8,
            formats::SPARSE_FP8 => Codes::SparseFp8,
            other => unreachable!("{} is not packed", other.name),
        };
        let shape = Shape { codes, record, experts, gated, row_tiles, steps };
        Ok(Self {
            gpu: gpu.clone(),
            shape,
            planner: Planner::new(Machine::of(gpu)?, shape, tune::Stored::load(gpu, &shape)),
            n: packed.n,
            k: up[0].k() as u32,
            packed_k: packed.k,
            codes: gpu.upload_immutable(&packed.codes)?,
            records: gpu.upload_immutable(&packed.records)?,
            channels: gpu.upload_immutable(packed.channel_bytes())?,
            gather: gpu.upload_immutable(packed.gather.as_deref().unwrap_or_default())?,
            act_scale: gpu.upload_immutable(packed.act_scale.as_deref().unwrap_or_default())?,
            ones: gpu.upload_immutable(if codes == Codes::Fp8 {
                &[1f32; TILE_ROWS as usize][..]
            } else {
                &[]
            })?,
        })
    }

    pub fn device_bytes(&self) -> usize {
        let parts = [&self.codes, &self.records, &self.channels, &self.gather, &self.act_scale, &self.ones];
        parts.iter().map(|part| part.bytes()).sum()
    }

    /// Room for a copy of x as the product takes it, then for its scales.
    pub fn workspace_bytes(&self, max_m: usize, options: &Options) -> usize {
        let scales = match options.activations {
            _ if self.shape.codes.x_bytes() == 2 => 0,
            Some(ActivationScaling::Block) => self.k.div_ceil(SCALE_BLOCK),
            _ => 1,
        };
        max_m * (self.copy_pitch() + 4 * u64::from(scales)) as usize
    }

    fn copy_pitch(&self) -> u64 {
        (self.packed_k * self.shape.codes.x_bytes()).next_multiple_of(STEP_X_BYTES).into()
    }

    /// Loads every kernel that a call of up to `max_m` tokens may use.
    pub fn prepare(&self, max_m: usize, options: &Options) -> Result<()> {
        let mut names = vec![prepare::gather_kernel(&self.gpu)];
        if self.shape.codes.x_bytes() == 1 {
            names.extend(prepare::quantize_kernels(&self.gpu, options.activations));
        }
        for x in [DType::F16, DType::Bf16] {
            for block_scales in [false, self.shape.codes == Codes::Fp8] {
                let task = self.planner.task(self.request(max_m as u32, x, block_scales, options));
                names.extend(task.products_up_to(max_m as u32).map(|(_, product)| product.name));
            }
        }
        names.iter().try_for_each(|name| self.gpu.kernel(name).map(drop))
    }

    /// The kernel for `m` aligned bf16 tokens.
    pub fn describe(&self, m: usize, options: &Options) -> Result<String> {
        let mut request = self.request(
            m as u32,
            DType::Bf16,
            options.activations == Some(ActivationScaling::Block),
            options,
        );
        request.may_quantize = self.may_quantize(&request, options) && self.k.is_multiple_of(8);
        let plan = self.planner.plan(request, options.choice)?;
        Ok(format!("{}: {} blocks of {} threads", plan.choice, plan.blocks, plan.threads))
    }

    /// Every way to run a call, the most promising first.
    pub fn choices(&self, call: &Call) -> Vec<Choice> {
        self.planner.plans(self.request_of(call)).iter().map(|plan| plan.choice).collect()
    }

    fn request(&self, m: u32, x: DType, block_scales: bool, options: &Options) -> Request {
        let Shape { codes, record, experts, .. } = self.shape;
        let method = match codes {
            Codes::Ternary => Method::Native,
            Codes::Int4 | Codes::Int8
                if record.float_bytes == 2 && (x == DType::F16 || record.exact_in_bf16) =>
            {
                Method::Native
            }
            Codes::Int4 | Codes::Int8 => Method::Wide,
            _ if block_scales || record.float_bytes != 0 => Method::BlockScaled,
            _ if options.accumulation == Accumulation::Fast => Method::Fast,
            _ => Method::Promoted,
        };
        let x = if codes.x_bytes() == 1 { Number::Byte } else { number(x) };
        Request { m, x, method, may_quantize: false, byte_output: false, routed: experts > 1 }
    }

    /// Whether the product could quantise aligned 16-bit x itself.
    fn may_quantize(&self, request: &Request, options: &Options) -> bool {
        let by_token = matches!(options.activations, None | Some(ActivationScaling::Token));
        let small = request.m <= RESIDENT_TOKENS && request.m * self.k <= MOST_RESIDENT_ELEMENTS;
        let simple = request.x == Number::Byte && request.method != Method::BlockScaled && !request.routed;
        self.gpu.is_hopper() && by_token && small && simple
    }

    /// Whether x has to be quantised first.
    fn needs_quantizing(&self, call: &Call) -> bool {
        self.shape.codes.x_bytes() == 1 && call.x.dtype.size() == 2
    }

    fn request_of(&self, call: &Call) -> Request {
        let (x, quantizes) = (matrix(call.x, self.k), self.needs_quantizing(call));
        let scales = if quantizes { prepare::scales_at(call.options.activations, 0) } else { call.x_scales };
        let mut request =
            self.request(call.m as u32, call.x.dtype, matches!(scales, ScalesAt::Block(_)), &call.options);
        request.routed = call.routing.is_some();
        request.byte_output = call.y.dtype.size() == 1;
        request.may_quantize = quantizes
            && self.may_quantize(&request, &call.options)
            && launch::is_aligned(&x, request.m)
            && launch::has_whole_vectors(&x);
        request
    }

    /// # Safety
    /// As for [`crate::Linear::launch`].
    pub unsafe fn launch(&self, call: &Call) -> Result<()> {
        let (request, epilogue) = (self.request_of(call), call.options.epilogue);
        let plan = self.planner.plan(request, call.options.choice)?;
        let activation = launch::activation(epilogue.activation)?;
        let queue = Queue { gpu: &self.gpu, stream: call.stream, dependent: call.options.dependent };
        let (x, scales) = if plan.choice.quantizes {
            (matrix(call.x, self.k), Scales::default())
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.ready_x(queue, call)? }
        };
        // The block-scaled kernels apply any scales of x in their inner loop.
        let by_block = request.method == Method::BlockScaled && scales.address != 0;

        let Shape { codes, row_tiles, steps, experts, gated, record } = self.shape;
        let (records, groups, record) = match record.float_bytes {
            0 => (self.ones.address(), 0, UNIT_RECORD),
            _ => (self.records.address(), record.groups(steps * codes.step_k()), record),
        };
        let routing = call.routing.map_or(Routing::default(), |routing| Routing {
            table: routing.address,
            status: routing.status,
            capacity: routing.capacity.unwrap_or(0) as u32,
            ..Routing::default()
        });
        let problem = Problem {
            packed: Packed {
                codes: self.codes.address(),
                records,
                channels: self.channels.address(),
                row_tiles,
                steps,
                groups,
                record: record.into(),
            },
            x,
            block_scales: if by_block {
                scales
            } else {
                Scales { address: self.ones.address(), ..Scales::default() }
            },
            routing: Routing { m: request.m, experts, ..routing },
            output: Output {
                y: matrix(call.y, self.n),
                c: call.c.map(|c| matrix(c, self.n)).unwrap_or_default(),
                token_scales: if by_block { Scales::default() } else { scales },
                alpha: epilogue.alpha,
                beta: epilogue.beta,
                out_scale: epilogue.out_scale,
                activation,
                gated: gated.into(),
            },
        };
        // SAFETY: the caller's promise, and the plan is this call's.
        unsafe { launch::product(queue, &plan, problem) }
    }

    /// x and its scales as the product takes them: in place, or else copied to the workspace.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn ready_x(&self, queue: Queue, call: &Call) -> Result<(Matrix, Scales)> {
        let (from, m) = (matrix(call.x, self.k), call.m as u64);
        let to = Matrix { address: call.workspace, pitch: self.copy_pitch(), columns: self.packed_k, ..from };
        if self.needs_quantizing(call) {
            let (to, scaling) = (Matrix { number: Number::Byte, ..to }, call.options.activations);
            let mut scales =
                prepare::scales(prepare::scales_at(scaling, call.workspace + m * to.pitch), self.k);
            if scales.block_pitch != 0 {
                // The product reads one block's scales for many tokens at once.
                (scales.token_pitch, scales.block_pitch) = (4, 4 * m);
            }
            // SAFETY: the caller's promise, and the workspace has room for both.
            unsafe { queue.quantize(m, from, to, scales, scaling)? };
            return Ok((to, scales));
        }
        let scales = prepare::scales(call.x_scales, self.k);
        let (columns, factors) = (self.gather.address(), self.act_scale.address());
        if columns == 0 && factors == 0 && launch::is_aligned(&from, call.m as u32) {
            return Ok((from, scales));
        }
        // SAFETY: the caller's promise, and the workspace has room for the copy.
        unsafe { queue.gather(&GatherParams { from, to, columns, factors, m })? };
        Ok((to, scales))
    }
}
