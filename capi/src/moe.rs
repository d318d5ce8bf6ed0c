//! Expert blocks, and their launches.

use std::ffi::{c_char, c_void};

use lowbit::launch::{ChoicesAt, MoeLaunch};
use lowbit::{Moe, RawStream, Result};

use crate::device::LowbitDevice;
use crate::layer::accumulation;
use crate::moe_weights::LowbitMoeWeights;
use crate::operand::{LowbitMatrix, id_type};
use crate::pointer::{answer, answer_sized, array, borrow, borrow_mut, create, describe, destroy, sized};
use crate::status::{LowbitStatus, guard};

/// An expert block on a device, with settings. It gives `y = sum_i w_i E_i(x) + shared(x) + beta * c`, over the experts
/// that its router or the caller chooses. The same launch gives the same bits.
pub struct LowbitMoe(pub Moe);

/// A block's settings, each of which starts as zero.
#[repr(C)]
pub struct LowbitMoeOptions {
    /// `sizeof(LowbitMoeOptions)`.
    pub size: usize,
    /// Leaves FP8 sums in the tensor cores' accumulator, which keeps fewer bits than f32.
    pub fast_accumulation: bool,
    /// On Hopper, makes each kernel wait for the end of the one before it.
    pub no_dependent_launch: bool,
    /// The factor of c.
    pub beta: f32,
}

/// The operands of one call of a block. Pointers are the device's.
#[repr(C)]
pub struct LowbitMoeLaunch {
    /// `sizeof(LowbitMoeLaunch)`.
    pub size: usize,
    /// Rows of x, y and c.
    pub m: usize,
    /// `[M, H]`, in f16 or bf16.
    pub x: LowbitMatrix,
    /// `[M, H]` in f16, bf16 or f32, which is written. It overlaps nothing, except that c may be exactly y.
    pub y: LowbitMatrix,
    /// `[M, H]` in any of those types, which beta multiplies. Of a block's parts, give it to only one.
    pub c: LowbitMatrix,
    /// `[M, top_k]` experts, dense and unsorted; -1 means none. If this and the next three are zero, the router chooses.
    pub ids: *const c_void,
    /// `LOWBIT_DTYPE_I32`, `LOWBIT_DTYPE_U32` or `LOWBIT_DTYPE_I64`.
    pub id_dtype: u32,
    /// `[M, top_k]`: what multiplies each one's output.
    pub weights: *const f32,
    /// The columns of `ids` and `weights`. It need not be the router's.
    pub top_k: usize,
    /// Scratch memory at a multiple of 256 bytes, which no other stream uses meanwhile.
    pub workspace: *mut c_void,
    /// At least what `lowbit_moe_workspace_bytes` gives.
    pub workspace_bytes: usize,
    /// A `cudaStream_t`.
    pub stream: *mut c_void,
}

/// A block's sizes.
#[repr(C)]
pub struct LowbitMoeSizes {
    /// `sizeof(LowbitMoeSizes)`, which the caller sets.
    pub size: usize,
    /// E, the experts that ids number. A part may hold fewer.
    pub experts: usize,
    /// H, the columns of x and y.
    pub hidden: usize,
    /// The experts that the router chooses for each token, or 0 without a router.
    pub top_k: usize,
    /// The GPU memory of the experts, the router and the norm.
    pub device_bytes: usize,
}

/// Packs a block's experts and copies them to the device. For a GPU it reads a checkpoint's one at a time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_new(
    device: *const LowbitDevice,
    weights: *const LowbitMoeWeights,
    out: *mut *mut LowbitMoe,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            Moe::new(&borrow("device", device)?.0, borrow("weights", weights)?.block()).map(LowbitMoe)
        })
    }
}

/// Makes a block that shares the packed weights, any norm and the routing status of `block`, and has these settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_with_options(
    block: *const LowbitMoe,
    options: *const LowbitMoeOptions,
    out: *mut *mut LowbitMoe,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || sized("options", options)?.apply(&borrow("block", block)?.0).map(LowbitMoe)) }
}

impl LowbitMoeOptions {
    fn apply(&self, block: &Moe) -> Result<Moe> {
        let block = block.clone().beta(self.beta).accumulation(accumulation(self.fast_accumulation));
        // Refuses bad settings here, and not at the first launch.
        block.workspace_bytes(0, 1)?;
        Ok(block.dependent_launch(!self.no_dependent_launch))
    }
}

/// As `lowbit_layer_rms_norm`, with a `length` of H. The norm comes before the router and every expert, and c has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_rms_norm(
    block: *mut LowbitMoe,
    weight: *const f32,
    length: usize,
    epsilon: f32,
    one_plus: bool,
) -> LowbitStatus {
    guard(|| {
        // SAFETY: the crate's rule.
        let (block, weight) = unsafe { (borrow_mut("block", block)?, array("weight", weight, length)?) };
        let with_norm = if one_plus { Moe::rms_norm_one_plus } else { Moe::rms_norm };
        block.0 = with_norm(block.0.clone(), weight, epsilon)?;
        Ok(())
    })
}

/// Gives the block's sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_sizes(block: *const LowbitMoe, out: *mut LowbitMoeSizes) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let block = &borrow("block", block)?.0;
            Ok(LowbitMoeSizes {
                size,
                experts: block.expert_count(),
                hidden: block.hidden_size(),
                top_k: block.top_k().unwrap_or(0),
                device_bytes: block.device_bytes(),
            })
        })
    }
}

/// Writes which kernels run `m` tokens with `top_k` experts each, cut to fit `capacity` bytes with its NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_describe(
    block: *const LowbitMoe,
    m: usize,
    top_k: usize,
    out: *mut c_char,
    capacity: usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { describe(out, capacity, || borrow("block", block)?.0.describe(m, top_k)) }
}

/// Loads every kernel that up to `max_m` tokens with `top_k` experts each need, so that no launch has to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_prepare(
    block: *const LowbitMoe,
    max_m: usize,
    top_k: usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    guard(|| unsafe { borrow("block", block) }?.0.prepare(max_m, top_k))
}

/// Gives the workspace that is enough for any launch of up to `max_m` tokens with `top_k` experts each, whoever
/// chooses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_workspace_bytes(
    block: *const LowbitMoe,
    max_m: usize,
    top_k: usize,
    out: *mut usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || borrow("block", block)?.0.workspace_bytes(max_m, top_k)) }
}

/// Queues the block. After `lowbit_moe_prepare`, on a GPU, it never allocates, copies or waits, and one captured graph
/// serves any routing. An id that is out of range counts as -1, and sets the routing status.
/// The memory must stay valid until the work ends, and the block for as long as a graph holds the launch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_launch(
    block: *const LowbitMoe,
    operands: *const LowbitMoeLaunch,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too.
    guard(|| unsafe { borrow("block", block)?.0.launch(&sized("operands", operands)?.launch()?) })
}

impl LowbitMoeLaunch {
    fn launch(&self) -> Result<MoeLaunch> {
        let mut launch =
            MoeLaunch::new(self.m, self.x.operand()?, self.y.operand()?, RawStream::from_ptr(self.stream))
                .workspace(self.workspace as u64, self.workspace_bytes);
        launch.c = self.c.optional()?;
        // Half a set of choices is an error, and no request for the router.
        let (ids, weights) = (self.ids as u64, self.weights as u64);
        if (ids, self.id_dtype, weights, self.top_k) != (0, 0, 0, 0) {
            launch.choices = Some(ChoicesAt::new(ids, id_type(self.id_dtype)?, weights, self.top_k));
        }
        Ok(launch)
    }
}

/// Gives the device's address of a word that a launch sets to 1 if an id is neither -1 nor an expert's. An engine can
/// copy it back with its other results. It lives as long as the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_routing_status(
    block: *const LowbitMoe,
    out: *mut *const u32,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || Ok(borrow("block", block)?.0.routing_status() as *const u32)) }
}

/// Gives, and clears, whether a finished launch set the routing status. Wait for the stream first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_take_routing_fault(
    block: *const LowbitMoe,
    out: *mut bool,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || borrow("block", block)?.0.take_routing_fault()) }
}

/// Frees the block. The last one that shares some weights waits for work in flight, and frees those too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_free(block: *mut LowbitMoe) {
    // SAFETY: the crate's rule.
    unsafe { destroy(block) }
}
