//! What layers ask of the driver.

use std::collections::BTreeSet;

use lowbit::formats::cases::{Case, Data, Op, Spec};
use lowbit::gpu::{Gpu, LaunchConfig};
use lowbit::harness::{Placement, Staged, layer_for};
use lowbit::{ActivationScaling, Device, RawStream};

use crate::capturable::only_launches;
use crate::mock::{self, with_driver};

pub fn case(op: Op, m: usize) -> Case {
    Case::generate(&Spec::new(op, [m, 200, 512], Data::Real, 1)).unwrap()
}

fn normed(device: &Device, op: Op) -> lowbit::Linear {
    layer_for(device, &case(op, 1)).unwrap().rms_norm(&[1.0; 512], 1e-6).unwrap()
}

/// The name of any embedded kernel.
const AN_ENTRY: &str = lowbit_kernels::catalog::PRODUCTS[0].name;

#[test]
fn a_launch_reaches_the_driver_whole() {
    with_driver("none", || {
        let gpu = Gpu::cuda(0).unwrap();
        let [kernel, _] = [(); 2].map(|()| gpu.kernel(AN_ENTRY).unwrap());
        assert_eq!(mock::calls(c"cuLibraryLoad"), 1);
        for (cluster, dependent, resident) in [(1, false, 132), (1, true, 132), (4, false, 32), (2, true, 64)]
        {
            let config =
                LaunchConfig { grid: [8, 1, 1], block: 384, cluster, shared_bytes: 227 << 10, dependent };
            // SAFETY: the mock runs nothing.
            unsafe { gpu.launch(kernel, &config, &[0xabcd_u64; 4], RawStream::from_ptr(0x5000 as _)) }
                .unwrap();
            assert_eq!(
                mock::last_launch(),
                [8, 384, 227 << 10, cluster as usize, dependent.into(), 0x5000, 0xabcd]
            );
            assert_eq!(gpu.max_active_clusters(kernel, &config).unwrap(), resident);
        }
    });
}

#[test]
fn the_drivers_compiler_log_is_shown() {
    with_driver("bad-ptx", || {
        let message = Gpu::cuda(0).unwrap().kernel(AN_ENTRY).unwrap_err().to_string();
        assert!(message.ends_with(&format!("(compiling {AN_ENTRY}) ptxas fatal!")), "{message}");
    });
}

#[test]
fn after_prepare_a_launch_only_launches() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        // First, so that no other layer has loaded the kernel that resets its scale.
        let by_tensor = normed(&device, Op::Fp8).activation_scaling(ActivationScaling::Tensor);
        let both = |&op| [(op, normed(&device, op)), (op, layer_for(&device, &case(op, 1)).unwrap())];
        for (op, layer) in [(Op::Fp8, by_tensor)].into_iter().chain(Op::ALL.iter().flat_map(both)) {
            layer.prepare(300).unwrap();
            for (m, offset) in [(1, 0), (1, 1), (9, 0), (17, 0), (33, 1), (65, 0), (129, 0), (300, 0)] {
                let (case, bytes) = (case(op, m), layer.workspace_bytes(300).unwrap());
                let staged = Staged::new(&device, &case, Placement { offset, gap: 0 }, bytes).unwrap();
                let launch = staged.launch(RawStream::from_ptr(0x5000 as _));
                // SAFETY: the mock runs nothing.
                let launches = only_launches(&case.spec, || unsafe { layer.launch(&launch) }.unwrap());
                assert!(launches > 0 && mock::last_launch()[5] == 0x5000);
            }
        }
    });
}

#[test]
fn a_norm_adds_no_launch_where_x_is_quantised_or_gathered() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let launches = |layer: &lowbit::Linear, m: usize| {
            let (x, before) = (device.zeros::<lowbit::bf16>([m, 512]).unwrap(), mock::calls(c"cuLaunch"));
            layer.forward(&x).unwrap();
            mock::calls(c"cuLaunch") - before
        };
        for op in [Op::Ternary, Op::Fp8, Op::Swiglu, Op::Sparse] {
            let (layer, plain) = (normed(&device, op), layer_for(&device, &case(op, 1)).unwrap());
            for m in [2, 4, 8, 9, 300] {
                assert_eq!(launches(&layer, m), launches(&plain, m), "{op} with {m} tokens");
            }
            assert_eq!(launches(&layer, 1), 1, "{op}");
            assert!(layer.describe(1).unwrap().ends_with("with the norm inside"));
            assert!(layer.describe(9).unwrap().ends_with("with the norm in a prologue"));
        }
        let mut spec = Spec::new(Op::Int4, [1, 200, 512], Data::Real, 1).normed();
        (spec.act_order, spec.act_scale) = (true, true);
        assert_eq!(launches(&layer_for(&device, &Case::generate(&spec).unwrap()).unwrap(), 300), 2);
    });
}

#[test]
fn one_call_compiles_only_its_own_kernel() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let layer = layer_for(&device, &case(Op::Int4, 1)).unwrap();
        // The small kernel that copies x, with which planning asks how many clusters fit.
        assert_eq!(mock::calls(c"cuLibraryLoad"), 1);
        layer.forward(&device.zeros::<lowbit::bf16>([1, 512]).unwrap()).unwrap();
        assert_eq!(mock::calls(c"cuLibraryLoad"), 2);
    });
}

#[test]
fn prepare_compiles_the_planners_choices_and_no_other_product() {
    with_driver("none", || {
        let layer = layer_for(&Device::best().unwrap(), &case(Op::Ternary, 1)).unwrap();
        layer.prepare(4096).unwrap();
        let kernel = |m| layer.describe(m).unwrap().split(' ').next().unwrap().to_owned();
        let chosen: BTreeSet<String> = (1..=4096).map(kernel).collect();
        assert!(!chosen.contains("ternary_256"), "so small a layer is spread over more SMs: {chosen:?}");
        // The three prologues and the lookup come on top.
        assert_eq!(mock::calls(c"cuLibraryLoad"), chosen.len() + 4, "{chosen:?}");
    });
}

#[test]
fn a_device_asks_about_its_card_once() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let questions = |op| {
            layer_for(&device.clone(), &case(op, 1)).unwrap();
            mock::calls(c"cuOccupancy") + mock::calls(c"cuDeviceGet")
        };
        let first = questions(Op::Int4);
        assert_eq!([Op::Int4, Op::Fp8].map(questions), [first; 2]);
    });
}

#[test]
fn dependent_launch_is_on_unless_switched_off_or_before_hopper() {
    let is_dependent = |device: &Device, wanted: Option<bool>| {
        let layer = layer_for(device, &case(Op::Int4, 1)).unwrap();
        let layer = wanted.map_or(layer.clone(), |wanted| layer.dependent_launch(wanted));
        layer.forward(&device.zeros::<lowbit::bf16>([1, 512]).unwrap()).unwrap();
        mock::last_launch()[4] == 1
    };
    with_driver("none", || {
        let device = Device::best().unwrap();
        assert!(is_dependent(&device, None) && !is_dependent(&device, Some(false)));
        assert!(!is_dependent(&device.force_sm80(true), None));
    });
    with_driver("ada", || {
        let device = Device::best().unwrap();
        assert!(!is_dependent(&device, None));
        let message =
            layer_for(&device, &case(Op::Int4, 1)).unwrap().fp8_prompts(64).unwrap_err().to_string();
        assert!(
            message.contains("needs a Hopper GPU (compute capability 9.0), and Mock GPU is 8.9"),
            "{message}"
        );
    });
}
