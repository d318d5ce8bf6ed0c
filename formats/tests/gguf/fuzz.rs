//! Mutates sound files. The reader must refuse each one or give usable weights, and never ask for much memory.
//!
//! `LOWBIT_FUZZ_CASES` sets the length of the run. Case i always has seed i.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowbit_formats::Weights;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::definition::TYPES;
use crate::experts::{block, deepseek};
use crate::file::{self, File, array, string};
use crate::testdata;
use crate::types::random_blocks;

/// No test here has a file over 400 kB, so nothing in this program has a reason to pass this.
const MOST_BYTES: usize = 8 << 20;
static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watching;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

/// Each sound file, and about how much of it is its header.
fn seeds() -> Vec<(Vec<u8>, usize)> {
    let tokens = [array(8, 2), string("a"), string("bc")].concat();
    let mut every_type = File::of("llama").size("llama.attention.head_count", 1).key("tokens", 9, tokens);
    for (number, &kind) in TYPES.iter().enumerate() {
        let bytes = random_blocks(kind, 2, &mut StdRng::seed_from_u64(0));
        every_type = every_type.tensor(
            &format!("blk.{number}.attn_q.weight"),
            &[2, kind.weights as u64],
            kind.id,
            bytes,
        );
    }
    let biased =
        block("gpt-oss").size("general.alignment", 8).counting("blk.0.ffn_down_exps.bias", &[4, 2], 0.0);
    let written = [every_type, deepseek(), biased].map(|file| (file.bytes(), 1000));
    written.into_iter().chain([(fs::read(testdata("moe/qwen3-gguf/model.gguf")).unwrap(), 1500)]).collect()
}

fn mutate(bytes: &mut Vec<u8>, header: usize, rng: &mut StdRng) {
    let reach = if rng.random_ratio(7, 8) { bytes.len().min(header) } else { bytes.len() };
    let Some(at) = (reach > 0).then(|| rng.random_range(0..reach)) else { return };
    let edges = [0, 1, 2, 3, 8, 9, 32, 256, 1 << 31, 1 << 32, 1 << 62, u64::MAX];
    match rng.random_range(0..16) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2..6 => bytes[at..]
            .iter_mut()
            .zip(edges.choose(rng).unwrap().to_le_bytes())
            .for_each(|(byte, new)| *byte = new),
        6..11 => bytes[at] = rng.random_range(0..44),
        _ => bytes[at] ^= 1 << rng.random_range(0..8),
    }
}

/// Whether it opened.
fn exercise(bytes: &[u8]) -> bool {
    let Ok(model) = file::open(bytes) else { return false };
    let names = model.layer_names().into_iter().take(20);
    for name in names.chain(["lm_head", "model.layers.0.self_attn.q_proj"]) {
        let _ =
            (model.stored_bytes(name), model.tensor(&format!("{name}.weight")).map(|tensor| tensor.to_f32()));
        if let Ok(weights @ Weights::Int(_)) = model.linear(name) {
            assert!(weights.dequantize_row(weights.n() - 1).iter().all(|value| value.is_finite()));
        }
    }
    let _ = (
        model.other_matrices(),
        model.experts("blk.0.experts", "up_proj"),
        model.moe("blk.0").map(|block| block.load()),
    );
    true
}

#[test]
fn mutated_files_never_panic_or_take_much_memory() {
    let cases = std::env::var("LOWBIT_FUZZ_CASES").map_or(2000, |cases| cases.parse().unwrap());
    let (seeds, mut opened) = (seeds(), 0);
    for case in 0..cases {
        let rng = &mut StdRng::seed_from_u64(case);
        let (mut bytes, header) = seeds.choose(rng).unwrap().clone();
        (0..rng.random_range(1..3)).for_each(|_| mutate(&mut bytes, header, rng));
        opened +=
            u64::from(catch_unwind(|| exercise(&bytes)).unwrap_or_else(|_| panic!("case {case} panicked")));
        let largest = LARGEST.load(Ordering::Relaxed);
        assert!(largest <= MOST_BYTES, "by case {case}, {largest} bytes were asked for at once");
    }
    assert!(
        opened > cases / 10 && opened < cases * 9 / 10,
        "{opened} of {cases} opened: the mutations are one-sided"
    );
}
