//! The driver layer against a mock `libcuda.so.1`, which runs no kernel.
#![cfg(cuda)]

mod archives;
mod blocks;
mod capturable;
mod compiled;
mod layers;
mod mock;
mod neighbours;
mod results;

use std::time::Duration;

use lowbit::gpu::{Gpu, L2Promotion, Swizzle, TensorMapSpec, Timer};
use lowbit::{Device, DeviceKind, Error};

use self::mock::with_driver;

#[test]
fn a_broken_driver_is_an_error_and_never_the_cpu() {
    for (fault, words) in [
        ("corrupt", "invalid ELF header"),
        ("stub", "LD_LIBRARY_PATH"),
        ("old", "supports CUDA 12.2, and lowbit needs 12.4; install NVIDIA driver R550"),
        ("mismatch", "803: unsupported display driver"),
        ("future-code", "4242: unknown error"),
    ] {
        with_driver(fault, || {
            let error = Device::best().unwrap_err();
            assert!(matches!(error, Error::Driver(_)) && error.to_string().contains(words), "{error}");
        });
    }
}

#[test]
fn with_no_gpu_only_best_falls_back() {
    with_driver("no-device", || {
        assert_eq!(Device::best().unwrap().kind(), DeviceKind::Cpu);
        assert!(Device::cuda(0).unwrap_err().to_string().contains("CUDA_VISIBLE_DEVICES"));
    });
}

#[test]
fn a_gpu_before_ampere_is_refused() {
    with_driver("turing", || {
        let message = Device::best().unwrap_err().to_string();
        assert!(message.contains("Mock GPU has compute capability 7.5, and lowbit needs 8.0"), "{message}");
    });
}

#[test]
fn the_card_is_described() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        assert_eq!(device.to_string(), "cuda (Mock GPU, sm_90a kernels)");
        let facts = device.gpu().unwrap().facts();
        assert_eq!(
            (facts.sm_count, facts.shared_bytes_per_block, facts.shared_bytes_per_sm),
            (132, 227 << 10, 228 << 10)
        );
        assert_eq!(device.force_sm80(true).to_string(), "cuda (Mock GPU, sm_80 kernels)");
        assert!(Device::cuda(1).unwrap_err().to_string().contains("no GPU 1, as the driver sees 1"));
    });
}

#[test]
fn running_out_of_memory_loses_nothing() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let at_first = device.free_bytes().unwrap();
        let (kept, large) =
            (device.upload(&[1, 2, 3], [3]).unwrap(), device.zeros::<u8>([40 << 20]).unwrap());
        let error = device.zeros::<u8>([40 << 20]).unwrap_err();
        assert!(
            matches!(error, Error::OutOfMemory { free, .. } if free == device.free_bytes().unwrap()),
            "{error}"
        );
        drop(large);
        assert_eq!(device.zeros::<u8>([40 << 20]).unwrap().to_vec().unwrap(), vec![0; 40 << 20]);
        assert_eq!(kept.to_vec().unwrap(), [1, 2, 3]);
        drop(kept);
        assert_eq!(device.free_bytes().unwrap(), at_first);
    });
}

#[test]
fn each_thread_keeps_its_own_context() {
    with_driver("none", || {
        const FOREIGN: usize = 0xf0;
        mock::push_context(FOREIGN);
        let device = Device::best().unwrap();
        let tensor = device.upload(&[4, 5], [2]).unwrap();
        assert!(device.zeros::<u8>([1 << 40]).is_err());
        assert_eq!(mock::current_context(), FOREIGN);
        let elsewhere = move || {
            assert_eq!(tensor.to_vec().unwrap(), [4, 5]);
            drop((tensor, device));
            mock::current_context()
        };
        assert_eq!(std::thread::spawn(elsewhere).join().unwrap(), 0);
        assert_eq!(mock::calls(c"cuMemFree"), 1);
    });
}

#[test]
fn a_tensor_map_reaches_the_driver_whole() {
    with_driver("none", || {
        let spec = TensorMapSpec {
            address: 0x7000_0000_0100,
            element_bytes: 2,
            columns: 576,
            rows: 33,
            row_pitch: 1168,
            box_columns: 64,
            box_rows: 16,
            swizzle: Swizzle::Bytes128,
            l2_promotion: L2Promotion::Bytes128,
        };
        let gpu = Gpu::cuda(0).unwrap();
        let words: [u64; 16] = bytemuck::cast(gpu.encode_tensor_map(&spec).unwrap());
        assert_eq!(words[..9], [1, 0x7000_0000_0100, 576, 33, 1168, 64, 16, 3, 2]);
        let error = gpu.encode_tensor_map(&TensorMapSpec { swizzle: Swizzle::Bytes64, ..spec }).unwrap_err();
        assert!(error.to_string().contains("within the swizzle"), "{error}");
    });
}

#[test]
fn the_timer_divides_a_replay_among_its_launches_and_frees_what_it_made() {
    with_driver("none", || {
        let (gpu, mut seen) = (Gpu::cuda(0).unwrap(), Vec::new());
        let launch = |index, _| {
            seen.push(index);
            Ok(())
        };
        // SAFETY: nothing is launched.
        let timing =
            unsafe { Timer { launches: 4, samples: 3, rest: Duration::ZERO }.time(&gpu, launch) }.unwrap();
        assert_eq!((timing.median_us, seen), (125.0, vec![0, 0, 1, 2, 3]));
        let freed = [c"cuEventDestroy", c"cuGraphDestroy", c"cuGraphExecDestroy", c"cuStreamDestroy"];
        assert_eq!(freed.map(mock::calls), [6, 1, 1, 1]);
    });
}
