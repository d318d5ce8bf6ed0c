//! lowbit beside an application's own streams, captures and green contexts.

use lowbit::formats::cases::{Case, Data, Op, Spec};
use lowbit::harness::{Placement, Staged, layer_for};
use lowbit::{Device, RawStream};

use crate::layers::case;
use crate::mock::{self, with_driver};

#[test]
fn building_and_dropping_leave_another_threads_capture_whole() {
    with_driver("none", || {
        mock::capture_globally(true);
        let device = Device::best().unwrap();
        let layer = layer_for(&device, &case(Op::Fp8, 1)).unwrap();
        layer.prepare(40).unwrap();
        let y = layer.forward(&device.zeros::<lowbit::bf16>([2, 512]).unwrap()).unwrap();
        y.to_vec().unwrap();
        drop((layer, y));
        device.release_memory();
        assert_eq!(
            mock::calls(c"cuMemFree"),
            mock::calls(c"cuMemAlloc") - 1,
            "all but the stream's workspace"
        );
        assert_eq!(mock::calls(c"ruined capture"), 0);
    });
}

#[test]
fn memory_is_freed_only_after_the_launches_on_every_stream() {
    with_driver("none", || {
        let (device, case) = (Device::best().unwrap(), case(Op::Int4, 1));
        // More streams than there are events for at first, and then as many new ones, which take those over.
        for (round, events) in [(1, 40), (2, 40)] {
            let layer = layer_for(&device, &case).unwrap();
            let staged =
                Staged::new(&device, &case, Placement::default(), layer.workspace_bytes(1).unwrap()).unwrap();
            for stream in (0..40).map(|index| RawStream::from_ptr((0x10_0000 * round + 8 * index) as _)) {
                // SAFETY: the mock runs nothing.
                unsafe { layer.launch(&staged.launch(stream)) }.unwrap();
            }
            let before = mock::calls(c"cuMemFree");
            drop(layer);
            assert!(mock::calls(c"cuMemFree") > before);
            assert_eq!([c"early free", c"cuEventCreate"].map(mock::calls), [0, events]);
        }
    });
}

#[test]
fn a_green_context_gets_plans_for_its_own_sms() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        // On the whole card, the first takes every SM, and the second divides K over a large cluster.
        for shape in [[1024, 4096, 256], [1, 128, 16384]] {
            let case = Case::generate(&Spec::new(Op::Int4, shape, Data::Exact, 1)).unwrap();
            let layer = layer_for(&device, &case).unwrap();
            layer.prepare(shape[0]).unwrap();
            let bytes = layer.workspace_bytes(shape[0]).unwrap();
            let staged = Staged::new(&device, &case, Placement::default(), bytes).unwrap();
            let fits_the_share = |stream: usize| {
                // SAFETY: the mock runs nothing.
                unsafe { layer.launch(&staged.launch(RawStream::from_ptr(stream as _))) }.unwrap();
                let [blocks, _, _, cluster, ..] = mock::last_launch();
                blocks <= mock::GREEN_SMS && cluster <= 2
            };
            let loaded = mock::calls(c"cuLibraryLoad");
            assert_eq!(
                [0x5000, mock::GREEN_STREAM, 0x5000].map(fits_the_share),
                [false, true, false],
                "{shape:?}"
            );
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    assert!(!fits_the_share(0));
                    mock::push_context(mock::GREEN_CONTEXT);
                    assert!(fits_the_share(0), "the default stream is the current context's");
                    assert_eq!(mock::current_context(), mock::GREEN_CONTEXT);
                });
            });
            assert_eq!(mock::calls(c"cuLibraryLoad"), loaded, "`prepare` has loaded a share's kernels too");
        }
    });
}
