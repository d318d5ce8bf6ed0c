//! lowbit beside an application that calls the real driver itself.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use libloading::Library;
use lowbit::{Device, RawStream};
use lowbit_formats::cases::{Data, Op, Spec};

use crate::support::{ALIGNED, Rig, Trial, pairs};

tests!([cuda, cuda_sm80] alone: [
    building_and_dropping_leave_a_global_capture_whole,
    a_layer_may_be_dropped_with_launches_in_flight,
    every_operation_runs_in_a_green_context,
]);

type Handle = *mut c_void;

/// Calls a driver function, whose arguments are each given with their type. It must stand in an `unsafe` block.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let function = DRIVER.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes())?;
        let code = function($($argument),*);
        ensure!(code == 0, "{} gave {code}", stringify!($name));
    }};
}

// SAFETY: the driver's initialisers are sound to run.
static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

fn trial(device: &Device, op: Op, shape: [usize; 3]) -> Result<Trial<'_>> {
    Trial::of(device, &Spec::new(op, shape, Data::Exact, 11))
}

/// This thread captures as PyTorch does, while another builds, prepares, runs and drops layers.
fn building_and_dropping_leave_a_global_capture_whole(rig: &Rig) {
    const GLOBAL_MODE: u32 = 0;
    rig.each_in_turn(Op::ALL, |device, &op| {
        let captured = trial(device, Op::Int4, [3, 136, 528])?;
        captured.layer.prepare(3)?;
        let (staged, stream) = (captured.stage(ALIGNED)?, device.new_stream()?);
        let target = rig.target();
        let elsewhere = move || -> Result<()> {
            let device = target.open();
            let other = trial(&device, op, [40, 200, 1040])?;
            other.layer.prepare(100)?;
            other.check(ALIGNED, None).map(drop)
        };
        let (raw, mut graph, mut executable) = (stream.raw().as_ptr(), null_mut(), null_mut());
        // SAFETY: these are the driver's signatures, and the layer and `staged` outlive the replay.
        unsafe {
            cu!(cuStreamBeginCapture_v2(raw => Handle, GLOBAL_MODE => u32));
            let launched = captured.layer.launch(&staged.launch(stream.raw()));
            let other = std::thread::spawn(elsewhere).join().expect("it does not panic");
            cu!(cuStreamEndCapture(raw => Handle, &mut graph => *mut Handle));
            launched?;
            other?;
            in_context_of(raw, || {
                cu!(cuGraphInstantiateWithFlags(&mut executable => *mut Handle, graph => Handle, 0 => u64));
                cu!(cuGraphLaunch(executable => Handle, raw => Handle));
                Ok(())
            })?;
        }
        stream.synchronize()?;
        Ok(staged.check(&captured.expected).map(drop)?)
    });
}

/// # Safety
/// The stream is live.
unsafe fn in_context_of(stream: Handle, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut context = null_mut();
    // SAFETY: these are the driver's signatures.
    unsafe {
        cu!(cuStreamGetCtx(stream => Handle, &mut context => *mut Handle));
        cu!(cuCtxPushCurrent_v2(context => Handle));
        let result = work();
        cu!(cuCtxPopCurrent_v2(&mut context => *mut Handle));
        result
    }
}

/// The caller's stream is gone by then too, and the weights' memory is at once used again.
fn a_layer_may_be_dropped_with_launches_in_flight(rig: &Rig) {
    rig.each_in_turn(&[Op::Int4], |device, &op| {
        let kept = trial(device, op, [512, 4096, 4096])?;
        let (staged, stream) = (kept.stage(ALIGNED)?, device.new_stream()?);
        let layer = lowbit::harness::layer_for(device, &kept.case)?;
        // SAFETY: `staged` holds this layer's operands, and dropping the layer waits for the work.
        (0..300).try_for_each(|_| unsafe { layer.launch(&staged.launch(stream.raw())) })?;
        let bytes = layer.device_bytes();
        drop((stream, layer));
        let _reused = device.upload(&vec![0xffu8; bytes], [bytes])?;
        Ok(staged.check(&kept.expected).map(drop)?)
    });
}

/// On the context's own stream, and on the default one while the context is current.
fn every_operation_runs_in_a_green_context(rig: &Rig) {
    // On the whole card, the first divides K over large clusters, and the last takes every SM.
    let shapes = [[1, 256, 16384], [40, 1096, 4112], [600, 4096, 528]];
    for sm_count in [8, 40] {
        let _opens_the_driver = rig.target().open();
        let (context, stream) = green_context(sm_count).unwrap();
        rig.each_in_turn(&pairs(Op::ALL, &shapes), |device, &(op, shape)| {
            let trial = trial(device, op, shape)?;
            let (first, second) = (trial.stage(ALIGNED)?, trial.stage(ALIGNED)?);
            let gpu = device.gpu().expect("this test has a card");
            // SAFETY: these are the driver's signatures, the operands are this layer's, and each stream is waited for.
            unsafe {
                trial.layer.launch(&first.launch(RawStream::from_ptr(stream)))?;
                cu!(cuStreamSynchronize(stream => Handle));
                cu!(cuCtxPushCurrent_v2(context => Handle));
                let launched = trial.layer.launch(&second.launch(RawStream::DEFAULT));
                let seen = [RawStream::DEFAULT, RawStream::from_ptr(stream), device.stream().raw()]
                    .map(|stream| gpu.queue(stream, false, |queue| Ok(queue.sm_count)).ok());
                cu!(cuStreamSynchronize(null_mut() => Handle));
                cu!(cuCtxPopCurrent_v2(&mut null_mut() => *mut Handle));
                launched?;
                ensure!(
                    seen == [sm_count, sm_count, gpu.facts().sm_count].map(Some),
                    "the streams have {seen:?} SMs"
                );
            }
            first.check(&trial.expected)?;
            Ok(second.check(&trial.expected).map(drop)?)
        });
    }
}

/// A green context of GPU 0 as an ordinary one, and a stream of it.
fn green_context(sm_count: u32) -> Result<(Handle, Handle)> {
    type Resource = [u64; 18];
    const SM_RESOURCE: u32 = 1;
    const DEFAULT_STREAM: u32 = 1;
    const NON_BLOCKING: u32 = 1;
    let (mut all, mut share, mut groups) = ([0; 18], [0; 18], 1);
    let [mut description, mut green, mut context, mut stream] = [null_mut(); 4];
    // SAFETY: these are the driver's signatures, and a resource has 144 bytes.
    unsafe {
        cu!(cuDeviceGetDevResource(0 => i32, &mut all => *mut Resource, SM_RESOURCE => u32));
        cu!(cuDevSmResourceSplitByCount(
            &mut share => *mut Resource, &mut groups => *mut u32, &all => *const Resource, null_mut() => *mut Resource,
            0 => u32, sm_count => u32
        ));
        cu!(cuDevResourceGenerateDesc(&mut description => *mut Handle, &mut share => *mut Resource, 1 => u32));
        cu!(cuGreenCtxCreate(&mut green => *mut Handle, description => Handle, 0 => i32, DEFAULT_STREAM => u32));
        cu!(cuCtxFromGreenCtx(&mut context => *mut Handle, green => Handle));
        cu!(cuCtxPushCurrent_v2(context => Handle));
        cu!(cuStreamCreate(&mut stream => *mut Handle, NON_BLOCKING => u32));
        cu!(cuCtxPopCurrent_v2(&mut null_mut() => *mut Handle));
    }
    Ok((context, stream))
}
