//! What loading costs in heap, work and file handles. This is a program of its own, because it replaces the allocator.

#![allow(dead_code, reason = "only some of the shared samples are used here")]

#[path = "checkpoint/model.rs"]
mod model;
#[path = "checkpoint/samples.rs"]
mod samples;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_formats::Slice;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointErrorKind, Dtype, Export};
use lowbit_formats::pack::pack;
use lowbit_formats::quantize::Scheme;
use tempfile::TempDir;

use crate::model::{LAYER, Model};
use crate::samples::{Sample, WHOLE, bytes, every_variant, int4};

const LAYERS: usize = 8;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// How many more allocations of at least [`LARGE`] bytes succeed.
static LARGE_ALLOWED: AtomicUsize = AtomicUsize::new(usize::MAX);
const LARGE: usize = 8192;
/// The counts are the whole process's, so tests take turns.
static TURN: Mutex<()> = Mutex::new(());

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call fails, or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE
            && LARGE_ALLOWED.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
        {
            return std::ptr::null_mut();
        }
        ALLOCATIONS.fetch_add(1, Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs on two threads, so that per-thread scratch is the same on any machine.
fn on_two_threads<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(work)
}

fn peak_heap(work: impl FnOnce() + Send) -> usize {
    on_two_threads(|| {
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        work();
        PEAK.load(Relaxed) - before
    })
}

/// A model of several copies of a layer, and the bytes of one.
fn save_copies(layer: &Model) -> (TempDir, usize) {
    let empty = Model { config: layer.config.clone(), ..Model::default() };
    let model = (0..LAYERS).fold(empty, |model, number| model.and(&format!("layers.{number}.proj"), layer));
    (model.save(), layer.tensors.values().map(|tensor| tensor.bytes.len()).sum())
}

fn for_each_format(shape: [usize; 2], mut test: impl FnMut(&str, &TempDir, usize)) {
    let (four, eight) = (int4(shape, 128), bytes(shape, [1, WHOLE]));
    let formats: [(&str, &dyn Fn() -> Model); 9] = [
        ("GPTQ int4", &|| four.gptq("gptq")),
        ("GPTQ int4, act-order", &|| four.clone().act_order().gptq("gptq")),
        ("AWQ", &|| four.awq()),
        ("compressed-tensors int4, groups of 32", &|| int4(shape, 32).pack_quantized()),
        ("compressed-tensors int8", &|| eight.clone().symmetric().pack_quantized()),
        ("compressed-tensors FP8", &|| eight.float_quantized()),
        ("compressed-tensors 2:4", &|| eight.sparse()),
        ("block FP8", &|| bytes(shape, [128, 128]).block_fp8()),
        ("BitNet", &|| four.bitnet(None)),
    ];
    for (format, layer) in formats {
        let (folder, layer_bytes) = save_copies(&layer());
        test(format, &folder, layer_bytes);
    }
}

fn load_and_pack(folder: &TempDir) {
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for name in checkpoint.layer_names() {
        pack(&[checkpoint.linear(name).unwrap()], None).unwrap();
    }
}

#[test]
fn loading_and_packing_take_under_three_layers_of_heap() {
    let _turn = TURN.lock();
    for_each_format([1024, 1024], |format, folder, layer_bytes| {
        let ratio = peak_heap(|| load_and_pack(folder)) as f64 / layer_bytes as f64;
        println!("{format}: {ratio:.2} layers");
        assert!((1.0..3.0).contains(&ratio), "{format} took {ratio:.2} layers");
    });
}

#[test]
fn an_eighth_of_a_layer_takes_under_three_quarters_of_its_heap() {
    let _turn = TURN.lock();
    for_each_format([1024, 1024], |format, folder, layer_bytes| {
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for slice in [Slice::N(128..256), Slice::K(128..256)] {
            let peak = peak_heap(|| drop(checkpoint.linear_slice("layers.0.proj", &slice).unwrap()));
            let ratio = peak as f64 / layer_bytes as f64;
            let is_read_whole = ["compressed-tensors 2:4", "BitNet"].contains(&format);
            assert_eq!(ratio > 0.75, is_read_whole, "{slice:?} of {format} took {ratio:.2} layers");
        }
    });
}

#[test]
fn going_through_a_quarter_of_each_expert_takes_under_half_an_expert_of_heap() {
    const EXPERTS: usize = 16;
    let _turn = TURN.lock();
    let layer = int4([512, 512], 128).gptq("gptq");
    let expert_bytes = 3 * layer.tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>();
    let keys =
        serde_json::json!({"model_type": "mixtral", "num_local_experts": EXPERTS, "num_experts_per_tok": 2});
    let router = model::Tensor::floats(Dtype::BF16, &[EXPERTS, 512], &[0.0; EXPERTS * 512]);
    let empty = Model { config: layer.config.clone(), ..Model::default() }.about(&keys);
    let names = (0..EXPERTS).flat_map(|id| (1..=3).map(move |layer| format!("moe.experts.{id}.w{layer}")));
    let folder =
        names.fold(empty.beside("moe.gate.weight", router), |model, name| model.and(&name, &layer)).save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let peak = peak_heap(|| {
        let rank = checkpoint.moe("moe").unwrap().slice_width(128..256).unwrap();
        rank.held_experts().for_each(|id| assert_eq!(rank.expert(id).unwrap().width(), 128));
    });
    let ratio = peak as f64 / expert_bytes as f64;
    println!("a rank's slice of {EXPERTS} experts: {ratio:.2} experts");
    assert!((0.25..0.5).contains(&ratio), "it took {ratio:.2} experts");
}

#[test]
fn quantising_takes_under_three_layers_of_heap() {
    let _turn = TURN.lock();
    let (folder, layer_bytes) = save_copies(&bytes([256, 1024], [1, WHOLE]).plain(Dtype::BF16));
    for scheme in Scheme::ALL.iter().copied() {
        let peak = peak_heap(|| {
            let checkpoint = Checkpoint::open(folder.path()).unwrap();
            let export = Export::plan(&checkpoint, scheme, None).unwrap();
            export.write(&folder.path().join(scheme.name()), |_| ()).unwrap();
        });
        let ratio = peak as f64 / layer_bytes as f64;
        println!("quantize {scheme}: {ratio:.2} layers");
        assert!(ratio < 3.0, "{scheme} took {ratio:.2} layers");
    }
}

/// A model of tiny layers, each of which has a target of its own, in one of two groups.
fn many_layers(count: usize, target: impl Fn(&str) -> String) -> (TempDir, Vec<String>) {
    let kinds = [int4([1, 8], 8), bytes([1, 8], [1, 8])].map(|sample| sample.symmetric().pack_quantized());
    let name = |at: usize| format!("model.layers.{}.mlp.experts.{}.down_proj", at / 256, at % 256);
    let names: Vec<_> = (0..count).map(name).collect();
    let mut model = Model { config: kinds[0].config.clone(), ..Model::default() };
    for (which, kind) in kinds.iter().enumerate() {
        let own = names.iter().skip(which).step_by(2);
        let mut group = kind.config["quantization_config"]["config_groups"]["group_0"].clone();
        group["targets"] = own.clone().map(|name| target(name)).collect();
        model = own.fold(model.set(&format!("config_groups/group_{which}"), group), |model, name| {
            model.and(name, kind)
        });
    }
    (model.save(), names)
}

/// The allocations of opening a model and reading every layer, and of the first layer that is read. A pattern is
/// compiled, which allocates, when it is first tried, so the second counts the patterns that are tried for one layer.
fn allocations_for(count: usize, target: impl Fn(&str) -> String) -> [usize; 2] {
    let (folder, names) = many_layers(count, target);
    on_two_threads(|| {
        let start = ALLOCATIONS.load(Relaxed);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let opened = ALLOCATIONS.load(Relaxed);
        checkpoint.linear(&names[count - 1]).unwrap();
        let first = ALLOCATIONS.load(Relaxed) - opened;
        assert_eq!(checkpoint.layer_names(), names);
        for (at, name) in names.iter().enumerate() {
            assert_eq!(checkpoint.linear(name).unwrap().format_name(), ["int4", "int8"][at % 2]);
        }
        [ALLOCATIONS.load(Relaxed) - start, first]
    })
}

#[test]
fn the_work_of_opening_every_layer_grows_as_their_number() {
    let _turn = TURN.lock();
    let check = |count: usize, target: fn(&str) -> String| {
        let ([few, first_of_few], [many, first_of_many]) =
            (allocations_for(500, target), allocations_for(count, target));
        let case = target("model.a.0");
        println!("{case}: {} and {} allocations a layer", few / 500, many / count);
        assert!(many / count <= few / 500 * 5 / 4, "{case}: {few} allocations grew to {many}");
        assert!(
            first_of_many <= 2 * first_of_few,
            "{case}: one layer's {first_of_few} grew to {first_of_many}"
        );
    };
    check(50_000, str::to_owned);
    check(5000, |name| format!("re:{name}$"));
    check(5000, |name| format!(r"re:(.*\.)?{}$", name["model.".len()..].replace('.', r"\.")));
}

#[test]
fn each_large_allocation_may_fail_with_an_error() {
    let _turn = TURN.lock();
    let mut models: Vec<_> = every_variant(512).into_iter().map(|(case, _, model)| (case, model)).collect();
    models.push(("small blocks", Sample::new([512, 296], 4, [2, 1]).with_unpacked_zero_points()));
    for (case, model) in models {
        let folder = model.save();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let attempt = |allowed: &usize| {
            let result = on_two_threads(|| {
                LARGE_ALLOWED.store(*allowed, Relaxed);
                let result = checkpoint.linear(LAYER);
                LARGE_ALLOWED.store(usize::MAX, Relaxed);
                result
            });
            result
                .inspect_err(|error| {
                    assert_eq!(error.kind(), CheckpointErrorKind::OutOfMemory, "{case}: {error}")
                })
                .is_ok()
        };
        assert!((0..100).find(attempt).is_some_and(|needed| needed > 0), "{case}");
    }
}

#[cfg(unix)]
#[test]
fn shards_hold_no_file_handles_and_a_lack_of_them_is_named() {
    fn with_handles<T>(most: libc::rlim_t, work: impl FnOnce() -> T) -> T {
        let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live struct.
        assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut usual) }, 0);
        // SAFETY: likewise.
        let set = |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        set(libc::rlimit { rlim_cur: most, ..usual });
        let result = work();
        set(usual);
        result
    }
    let _turn = TURN.lock();
    let layer = int4([8, 8], 8).awq();
    let folder = (0..100)
        .fold(layer.clone(), |model, number| model.and(&format!("l.{number}"), &layer))
        .save_sharded();
    let load = || model::load(folder.path());
    assert!(model::rows(&with_handles(32, load).unwrap()) == layer.expected);
    model::assert_error(with_handles(0, load), &["run out of file handles"]);
}
