//! The launches of one pass over some of a call's tokens.

use lowbit_formats::DType;
use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{
    COMBINE_THREADS, CombineParams, Ending, ExpertParams, MOST_FANNED_ROWS, Matrix, Norm, Number,
    READY_SHARED_BYTES, READY_THREADS, ReadyParams, Reals, RowSource, SORT_THREADS, ScaleSource, SortParams,
    VECTOR, Visits, sort_shared_bytes,
};

use super::block::DeviceBlock;
use super::experts::Group;
use super::norm::BlockNorm;
use super::path::Traffic;
use super::stack::Stack;
use super::workspace::{Workspace, pitch};
use crate::backend::call::{Call, RoutingAt};
use crate::backend::moe_call::{ExpertPath, MoeCall};
use crate::backend::operand::{Operand, ScalesAt, is_aligned};
use crate::backend::prologue::kernel_for;
use crate::error::Result;
use crate::gpu::{Grid, Queue};

/// The visits that one block of the sort places, which its threads ask for all at once.
const SORT_PORTION: u32 = 8 * SORT_THREADS;
/// The threads of the kernel that readies rows that an SM holds. The catalogue bounds it to this.
const READY_THREADS_PER_SM: u32 = 4 * READY_THREADS;

pub struct Pass<'a> {
    block: &'a DeviceBlock,
    norm: Option<&'a BlockNorm>,
    call: &'a MoeCall,
    queue: &'a Queue<'a>,
    x: Matrix,
    visits: Visits,
    traffic: Traffic,
    workspace: Workspace,
}

/// The x of one product.
#[derive(Clone, Copy)]
struct Rows {
    matrix: Matrix,
    scales: ScalesAt,
    is_by_token: bool,
    /// The factor that the sums need.
    alpha: f32,
}

impl<'a> Pass<'a> {
    /// The call has no more tokens than one pass takes.
    pub fn new(
        block: &'a DeviceBlock,
        norm: Option<&'a BlockNorm>,
        call: &'a MoeCall,
        queue: &'a Queue,
    ) -> Result<Self> {
        let mut visits = block.visits(call.m, call.top_k);
        let (traffic, mut workspace) =
            (DeviceBlock::traffic(&visits, &call.options), block.workspace(call.workspace, &visits));
        let (ids, id_type) =
            call.choices.map_or((workspace.router.ids, DType::I32), |given| (given.ids, given.id_type));
        visits.ids = ids;
        visits.id_shift = id_type.size().ilog2();
        visits.rows = if traffic.path == ExpertPath::Direct { 0 } else { workspace.rows };
        workspace.sorted.tile_shift = traffic.tile_tokens().ilog2();
        Ok(Self { block, norm, call, queue, x: call.x.matrix(block.hidden)?, visits, traffic, workspace })
    }

    /// # Safety
    /// As for `Moe::launch`. The same holds for each method below, once the ones before it have been called.
    pub unsafe fn run(&self) -> Result<()> {
        let tokens = (self.x, self.visits.m, self.norm.map(BlockNorm::params).unwrap_or_default());
        // SAFETY: the caller's promise.
        unsafe {
            self.block.router.launch(
                self.queue,
                tokens,
                self.call.choices.is_none(),
                self.workspace.router,
            )?;
            self.sort()?;
            for group in &self.block.experts.groups {
                group.products().try_for_each(|(stack, ending)| self.multiply(group, stack, ending))?;
            }
            self.combine()
        }
    }

    unsafe fn sort(&self) -> Result<()> {
        if self.visits.rows == 0 {
            return Ok(());
        }
        let params = SortParams { visits: self.visits, sorted: self.workspace.sorted, portion: SORT_PORTION };
        let blocks = self.visits.count().div_ceil(SORT_PORTION);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch(
                Job::Sort,
                [blocks, SORT_THREADS, sort_shared_bytes(self.visits.slot_count())],
                &params,
            )
        }
    }

    unsafe fn multiply(&self, group: &Group, stack: &Stack, ending: Ending) -> Result<()> {
        let inner = self.halves(self.workspace.inner, group.width());
        let is_down = ending == Ending::Plain;
        let (from, y) = if is_down { (inner, self.outputs()) } else { (self.x, inner) };
        let grouped = self.block.grouped((stack, ending), self.traffic, &self.call.options);
        // The experts' own product gathers tokens' rows as it goes.
        let is_in_place =
            is_down || self.norm.is_none() && grouped.is_none() && is_aligned(&from, self.visits.m);
        let x = if is_in_place && stack.takes_halves_as_they_are() {
            Rows { matrix: from, scales: ScalesAt::None, is_by_token: !is_down, alpha: 1.0 }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.ready(group, stack, from, !is_down) }?
        };
        let rows = group.most_rows(self.visits.m, self.visits.count());

        if let Some((layer, mut options)) = grouped {
            options.epilogue.alpha = x.alpha;
            let table = self.workspace.sorted.starts + 4 * u64::from(group.slots.first);
            let call = Call {
                m: rows as usize,
                x: Operand::of(x.matrix),
                x_scales: x.scales,
                y: Operand::of(y),
                c: None,
                routing: Some(RoutingAt { address: table, capacity: None, status: self.call.status }),
                options,
                workspace: 0,
                stream: self.call.stream,
            };
            // SAFETY: the caller's promise. x is aligned and in the product's own type, so it needs no workspace.
            return unsafe { layer.launch(&call) };
        }
        let plan = self.block.plan(
            (group, stack),
            &self.visits,
            (self.x.number, self.queue.sm_count),
            &self.call.options,
        )?;
        let params = ExpertParams {
            visits: self.visits,
            sorted: self.workspace.sorted,
            direct_visits: rows,
            slots: group.slots,
            packed: stack.packed(),
            x: x.matrix,
            x_scales: x.scales.scales(x.matrix.columns),
            x_is_by_token: x.is_by_token.into(),
            y,
            gate: self.workspace.gate,
            alpha: x.alpha,
            ending,
            gating: self.block.gating,
            row_shift: plan.division.row_shift,
            k_shift: plan.division.k_shift,
            row_sets: plan.row_sets,
            rounds: plan.rounds,
            shared: plan.shared,
        };
        // SAFETY: the caller's promise, and the plan is this product's.
        unsafe { self.queue.launch(plan.kernel.name, plan.grid, &params) }
    }

    /// Gives each of the group's visits its row as the stack takes it, from a matrix that is x or else has the visits' rows.
    unsafe fn ready(&self, group: &Group, stack: &Stack, from: Matrix, is_x: bool) -> Result<Rows> {
        let (input, columns) = (stack.weights.shape.format.x, stack.weights.k);
        let number = input.quantizer().map_or(from.number, Number::quantized_by);
        let to =
            Matrix { address: self.workspace.ready, pitch: pitch(columns, input.bytes()), columns, number };
        let scales = match (input.quantizer(), stack.scaling) {
            (None, _) => ScalesAt::None,
            (Some(_), ScaleSource::Block) => ScalesAt::Block(self.workspace.scales),
            (Some(_), ScaleSource::Token | ScaleSource::Stored | ScaleSource::Fixed) => {
                ScalesAt::Token(self.workspace.scales)
            }
        };
        let norm = self.norm.filter(|_| is_x);
        let alpha = norm.map_or(1.0, |norm| norm.gain_for(stack));
        let (source, jobs) = match (is_x, stack.readies_alike && self.visits.per_token() <= MOST_FANNED_ROWS)
        {
            (true, true) => (RowSource::Fanned, self.visits.m),
            (true, false) => (RowSource::Token, self.visits.count()),
            (false, _) => (RowSource::Own, self.visits.count()),
        };
        let threads = columns.div_ceil(VECTOR).next_multiple_of(32).min(READY_THREADS);
        let params = ReadyParams {
            visits: self.visits,
            slots: group.slots,
            from,
            to,
            scales: scales.scales(columns),
            norm: norm.map_or(Norm::default(), BlockNorm::params),
            columns: stack.columns.address(),
            factors: stack.factors.address(),
            limits: stack.limits.address(),
            headroom: alpha.recip(),
            source,
            scaling: stack.scaling,
            threads,
        };
        let blocks = jobs.min(READY_THREADS_PER_SM / threads * self.queue.sm_count);
        // SAFETY: the caller's promise.
        unsafe { self.launch(Job::Ready, [blocks, threads, READY_SHARED_BYTES], &params) }?;
        Ok(Rows { matrix: to, scales, is_by_token: false, alpha })
    }

    unsafe fn combine(&self) -> Result<()> {
        let (call, router) = (self.call, self.workspace.router);
        let reals = |operand: Operand| -> Result<Reals> {
            let is_f32 = operand.dtype == DType::F32;
            let halves = Operand { dtype: DType::F16, stride: 2 * operand.stride, ..operand };
            Ok(Reals {
                matrix: if is_f32 { halves } else { operand }.matrix(self.block.hidden)?,
                is_f32: is_f32.into(),
            })
        };
        let params = CombineParams {
            visits: self.visits,
            weights: call.choices.map_or(router.weights, |given| given.weights),
            shared_weights: if self.block.router.has_gate { router.shared_weights } else { 0 },
            status: call.status,
            outputs: self.outputs(),
            y: reals(call.y)?,
            c: call.c.map(reals).transpose()?.unwrap_or_default(),
            beta: call.options.beta,
            stretches: self.block.hidden.div_ceil(VECTOR * COMBINE_THREADS),
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(Job::Combine, [self.visits.m * params.stretches, COMBINE_THREADS, 0], &params) }
    }

    /// A matrix of x's type in the workspace.
    fn halves(&self, address: u64, columns: u32) -> Matrix {
        Matrix { address, pitch: pitch(columns, 2), columns, number: self.x.number }
    }

    fn outputs(&self) -> Matrix {
        self.halves(self.workspace.outputs, self.block.hidden)
    }

    /// # Safety
    /// As for [`Queue::launch`].
    unsafe fn launch<P>(
        &self,
        job: Job,
        [blocks, threads, shared_bytes]: [u32; 3],
        params: &P,
    ) -> Result<()> {
        let grid = Grid { blocks, threads, cluster: 1, shared_bytes };
        // SAFETY: the caller's promise.
        unsafe { self.queue.launch(kernel_for(self.queue.gpu, job)?, grid, params) }
    }
}
