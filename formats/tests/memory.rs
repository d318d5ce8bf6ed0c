//! Whichever large allocation fails, the caller gets `Error::OutOfMemory`. An abort ends this program.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering};

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::{Matrix, MatrixMut};
use lowbit_formats::quantize::{Granularity, Scheme, activations, quantize, relative_error};
use lowbit_formats::{
    ActivationScaling, Codes, Error, Experts, PlainWeights, Result, SparseWeights, Weights, bf16, cpu, pack,
};

/// A buffer with a byte for each row is large, and one of a row's size is not.
const N: usize = 1 << 14;
const K: usize = 136;

/// The large allocations that succeed before one fails. None fails while this is negative.
static GRANTS: AtomicIsize = AtomicIsize::new(-1);

struct Failing;

#[global_allocator]
static ALLOCATOR: Failing = Failing;

// SAFETY: it only passes calls on to the system's allocator, or reports failure.
unsafe impl GlobalAlloc for Failing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= N && GRANTS.fetch_sub(1, Ordering::Relaxed) == 0 {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Fails each of `work`'s large allocations in turn, and then lets it finish.
fn survives<T>(what: &str, mut work: impl FnMut() -> Result<T>) -> T {
    eprintln!("{what}");
    let mut grants = 0;
    loop {
        GRANTS.store(grants, Ordering::Relaxed);
        let result = work();
        let one_failed = GRANTS.swap(-1, Ordering::Relaxed) < 0;
        match result {
            Ok(value) if !one_failed && grants > 0 => return value,
            Err(Error::OutOfMemory { bytes, .. }) if one_failed && bytes >= N => grants += 1,
            other => panic!("{what}, after {grants} large allocations, gives {:?}", other.map(drop)),
        }
    }
}

fn quantisers() {
    let values: Vec<f32> = (0..N * K).map(|at| (at % 251) as f32 - 125.0).collect();
    let plain = PlainWeights::new([N, K], values.clone()).unwrap().with_bias(vec![1.0; N]).unwrap();
    let schemes = Scheme::ALL.iter().copied().map(|scheme| (scheme, None));
    for (scheme, group_size) in schemes.chain([(Scheme::Fp8, Some(128))]) {
        let weights = survives(scheme.name(), || quantize(&plain, scheme, group_size));
        // It has no way to fail, so it must need no large buffer.
        GRANTS.store(0, Ordering::Relaxed);
        relative_error(&plain, &weights);
        assert_eq!(GRANTS.swap(-1, Ordering::Relaxed), 0);
    }
    reshaping(&plain.into());

    let x = Matrix::new(&values, [N, K]).unwrap();
    survives("int8 x", || activations::try_to_int8(x));
    for scaling in [ActivationScaling::Tensor, ActivationScaling::Token, ActivationScaling::Block] {
        survives("e4m3 x", || activations::to_fp8(x, scaling));
    }
    let codes = vec![0; N * K];
    survives("codes", || Codes::from_signed(4, [N, K], &codes));
}

fn reshaping(weights: &Weights) {
    assert!(survives("try_clone", || weights.try_clone()) == *weights);
    let halves = [0..N / 2, N / 2..N].map(|rows| survives("slice_n", || weights.slice_n(rows.clone())));
    survives("slice_k", || weights.slice_k(128..K));
    survives("fuse", || Weights::fuse(&halves));
}

fn layers() {
    for (&op, every_option) in Op::ALL.iter().flat_map(|op| [(op, false), (op, true)]) {
        let mut spec = Spec::new(op, [2, N, K], Data::Exact, 1);
        if every_option {
            [spec.bias, spec.zeros, spec.act_order, spec.act_scale, spec.c] =
                [true, true, true, true, !spec.gated];
            spec.weight_scales = if op == Op::Sparse { Granularity::Tensor } else { Granularity::Block };
        }
        let case = survives(&spec.to_string(), || Case::generate(&spec));
        reshaping(&case.weights[0]);
        survives("pack", || pack::pack(&case.weights, case.gate.as_deref()));
        let mut y = vec![bf16::ZERO; 2 * N];
        survives("cpu", || cpu::run(&case.operation(), MatrixMut::new(&mut y, [2, N])?));

        if let Weights::Sparse(sparse) = &case.weights[0] {
            let dense = survives("to_dense", || sparse.try_to_dense());
            survives("from_dense", || SparseWeights::from_dense(&dense));
            let experts = Experts::new(vec![case.weights[0].clone(); 2]).unwrap();
            survives("slicing experts", || experts.slice_k(4..K));
            survives("packing experts", || pack::pack(experts.as_slice(), Some(experts.as_slice())));
        }
    }
}

/// One test, since the allocator belongs to the whole program.
#[test]
fn a_failed_allocation_is_an_error() {
    quantisers();
    layers();
}
