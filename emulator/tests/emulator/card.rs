//! The host's side.

use std::process::Command;

use lowbit_emulator::isa::*;
use lowbit_emulator::{Card, CardError, FaultKind, Launch, Profile, SEED_VARIABLE, TensorMapSpec};

use crate::rig::*;

#[test]
fn memory_is_poisoned_bounded_and_never_reused() {
    let card = Card::new(Profile::HOPPER);
    let (first, second) = (card.allocate(100).unwrap(), card.allocate(100).unwrap());
    assert_eq!((first % 256, card.free_bytes()), (0, Profile::HOPPER.memory_bytes - 200));
    card.write(first + 97, &[1, 2]).unwrap();
    let mut bytes = [0; 4];
    card.read(first + 96, &mut bytes).unwrap();
    assert_eq!(bytes, [0xff, 1, 2, 0xff]);
    for address in [first + 97, first - 1, second - 4, 0, u64::MAX] {
        assert!(matches!(card.read(address, &mut bytes), Err(CardError::BadAddress(_))), "{address:#x}");
    }
    assert!(card.free(first + 1).is_err());
    card.free(first).unwrap();
    card.allocate(100).unwrap();
    assert!(card.free(first).is_err() && card.write(first, &[0]).is_err());
    assert!(matches!(card.allocate(u64::MAX), Err(CardError::OutOfMemory { .. })));
}

#[test]
fn tensor_maps_follow_the_drivers_rules() {
    let (card, good) = (Card::new(Profile::HOPPER), map_of(4096));
    card.encode_tensor_map(&good).unwrap();
    assert!(Card::new(Profile::RTX_3090).encode_tensor_map(&good).is_err());
    for (spec, rule) in [
        (TensorMapSpec { address: 4104, ..good }, "address must be a multiple of 16"),
        (TensorMapSpec { element_bytes: 3, ..good }, "an element"),
        (TensorMapSpec { rows: 0, ..good }, "from 1 to 2^32"),
        (TensorMapSpec { row_stride_bytes: 136, ..good }, "stride must be a multiple of 16"),
        (TensorMapSpec { row_stride_bytes: 1 << 40, ..good }, "under 2^40"),
        (TensorMapSpec { row_stride_bytes: 112, ..good }, "cover a row"),
        (TensorMapSpec { box_rows: 257, ..good }, "from 1 to 256"),
        (TensorMapSpec { box_columns: 24, ..good }, "box must be a multiple of 16"),
        (TensorMapSpec { swizzle_bytes: 16, ..good }, "swizzle must be"),
        (TensorMapSpec { swizzle_bytes: 64, ..good }, "wider than the swizzle"),
    ] {
        let error = card.encode_tensor_map(&spec).unwrap_err().to_string();
        assert!(error.contains(rule), "{error}");
    }
}

#[test]
fn launches_that_the_driver_would_refuse() {
    let good = Launch {
        name: "empty",
        entry: |_| (),
        grid: [4, 1, 1],
        block: 1,
        cluster: [2, 1, 1],
        shared_bytes: 227 << 10,
        parameters: &[],
        dependent: false,
        seed: 0,
    };
    // SAFETY: the kernel does nothing.
    let launch = |profile, launch| unsafe { Card::new(profile).launch(&launch) }.err();
    assert_eq!(launch(Profile::HOPPER, good), None);
    for (profile, bad, says) in [
        (Profile::HOPPER, Launch { grid: [0, 1, 1], ..good }, "the grid"),
        (Profile::HOPPER, Launch { grid: [3, 1, 1], ..good }, "multiple of the cluster"),
        (Profile::HOPPER, Launch { block: 1025, ..good }, "1025 threads"),
        (Profile::HOPPER, Launch { grid: [9, 1, 1], cluster: [9, 1, 1], ..good }, "1 to 8 blocks"),
        (Profile::HOPPER, Launch { cluster: [0, 1, 1], ..good }, "1 to 8 blocks"),
        (Profile::HOPPER, Launch { parameters: &[0; 4097], ..good }, "parameters"),
        (Profile::RTX_3090, good, "compute capability 9.0"),
        (Profile::RTX_3090, Launch { cluster: [1; 3], ..good }, "shared memory"),
    ] {
        let fault = launch(profile, bad).expect(says);
        assert!(fault.kind == FaultKind::InvalidLaunch && fault.to_string().contains(says), "{fault}");
    }
}

#[test]
fn threads_of_the_host_share_a_card() {
    let card = Card::new(Profile::HOPPER);
    std::thread::scope(|scope| {
        for block in 1..=8 {
            let card = &card;
            scope.spawn(move || {
                let address = card.allocate(4).unwrap();
                card.fill(address, 4, 0).unwrap();
                let launch = Launch {
                    name: "count",
                    // SAFETY: the parameter is an address.
                    entry: |params| unsafe { raise_global_u32(*params.cast(), thread_index() + 1) },
                    grid: [50, 1, 1],
                    block,
                    cluster: [1; 3],
                    shared_bytes: 0,
                    parameters: &address.to_ne_bytes(),
                    dependent: false,
                    seed: 0,
                };
                // SAFETY: as the kernel expects.
                unsafe { card.launch(&launch) }.unwrap();
                let mut count = [0; 4];
                card.read(address, &mut count).unwrap();
                assert_eq!(u32::from_le_bytes(count), block);
            });
        }
    });
}

/// The environment belongs to the whole process, so this runs itself again in a child.
#[test]
fn the_environment_overrides_the_seed() {
    let fault = WARP.run(|_| trap(), false, 1).unwrap_err();
    if std::env::var_os(SEED_VARIABLE).is_some() {
        return println!("{fault}");
    }
    for (seed, says) in [("77", "LOWBIT_EMULATOR_SEED=77"), ("soon", "set it to a whole number")] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["the_environment_overrides_the_seed", "--nocapture"]).env(SEED_VARIABLE, seed);
        let output = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(output.contains(says), "{output}");
    }
}
