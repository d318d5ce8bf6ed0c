//! What all the launches of one pass have in common.

use lowbit_formats::DType;
use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{Matrix, Visits};

use super::block::DeviceBlock;
use super::experts::Group;
use super::norm::BlockNorm;
use super::path::Traffic;
use super::workspace::{Workspace, pitch};
use crate::backend::moe_call::MoeCall;
use crate::backend::prologue::kernel_for;
use crate::error::Result;
use crate::gpu::{Grid, Queue};

pub struct Context<'a> {
    pub block: &'a DeviceBlock,
    pub norm: Option<&'a BlockNorm>,
    pub call: &'a MoeCall,
    pub queue: &'a Queue<'a>,
    pub x: Matrix,
    pub visits: Visits,
    pub traffic: Traffic,
    pub workspace: Workspace,
}

impl<'a> Context<'a> {
    /// The call has no more tokens than one pass takes.
    pub fn new(
        block: &'a DeviceBlock,
        norm: Option<&'a BlockNorm>,
        call: &'a MoeCall,
        queue: &'a Queue,
    ) -> Result<Self> {
        let (x, mut visits) = (call.x.matrix(block.hidden)?, block.visits(call.m, call.top_k));
        let traffic = block.traffic(&visits, x.number, queue.sm_count, &call.options);
        let mut workspace = block.workspace(call.workspace, &visits);
        let (ids, id_type) =
            call.choices.map_or((workspace.router.ids, DType::I32), |given| (given.ids, given.id_type));
        visits.ids = ids;
        visits.id_shift = id_type.size().ilog2();
        visits.rows = if traffic.is_sorted() { workspace.rows } else { 0 };
        workspace.sorted.tile_tokens = traffic.tile_tokens;
        Ok(Self { block, norm, call, queue, x, visits, traffic, workspace })
    }

    /// What a group's gate and up give its down.
    pub fn inner(&self, group: &Group) -> Matrix {
        self.halves(self.workspace.inner, group.width())
    }

    pub fn outputs(&self) -> Matrix {
        let outputs = self.halves(self.workspace.outputs, self.block.hidden);
        if self.traffic.is_sliced() {
            Matrix { pitch: pitch(outputs.columns, 4), ..outputs }
        } else {
            outputs
        }
    }

    /// A matrix of x's type in the workspace.
    fn halves(&self, address: u64, columns: u32) -> Matrix {
        Matrix { address, pitch: pitch(columns, 2), columns, number: self.x.number }
    }

    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn launch<P>(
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
