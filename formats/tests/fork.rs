//! A forked child has none of its parent's threads, and must not wait for them.
#![cfg(unix)]

use std::path::Path;

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::checkpoint::{Checkpoint, Export};
use lowbit_formats::op::MatrixMut;
use lowbit_formats::quantize::{Scheme, quantize, relative_error};
use lowbit_formats::{Weights, cpu, pack};

/// Ends a child that hangs.
const PATIENCE_SECONDS: u32 = 120;

fn in_child(what: &str, work: impl FnOnce() + std::panic::UnwindSafe) {
    // SAFETY: the other threads are idle, so they hold no lock that the child needs. The child never returns.
    let status = unsafe {
        let child = libc::fork();
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            libc::alarm(PATIENCE_SECONDS);
            libc::_exit(std::panic::catch_unwind(work).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    };
    assert_eq!(status, 0, "{what} hung or failed; --nocapture shows why");
}

fn run_every_operation() {
    for (&op, seed) in Op::ALL.iter().flat_map(|op| (0..6).map(move |seed| (op, seed))) {
        let case = Case::generate(&Spec::varied(op, [5, 140, 300], Data::Real, seed)).unwrap();
        let shape = case.output_shape();
        let mut bytes = vec![0; shape[0] * shape[1] * case.spec.y.size()];
        let mut y = MatrixMut::from_bytes(case.spec.y, &mut bytes, shape, shape[1]).unwrap();
        cpu::run(&case.operation(), y).unwrap();
        y = MatrixMut::from_bytes(case.spec.y, &mut bytes, shape, shape[1]).unwrap();
        case.expected().unwrap().check_matrix(y.as_matrix()).unwrap();

        pack::pack(&case.weights, case.gate.as_deref()).unwrap();
        let weights = &case.weights[0];
        Weights::fuse(&[weights.slice_n(0..9).unwrap(), weights.try_clone().unwrap()]).unwrap();
        if let Weights::Sparse(sparse) = weights {
            sparse.to_dense();
        }
    }
}

fn read_and_quantise_checkpoints() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata");
    for folder in data.join("checkpoints").read_dir().unwrap() {
        let model = Checkpoint::open(folder.unwrap().path()).unwrap();
        model.layer_names().into_iter().for_each(|name| drop(model.linear(name).unwrap()));
    }
    let model = Checkpoint::open(data.join("tiny-llama")).unwrap();
    model.tensor("model.norm.weight").unwrap().to_f32().unwrap();
    let Weights::Plain(plain) = model.linear("lm_head").unwrap() else { panic!("the head is quantised") };
    let output = tempfile::tempdir().unwrap();
    for scheme in Scheme::ALL.iter().copied() {
        assert!(relative_error(&plain, &quantize(&plain, scheme, None).unwrap()) < 0.6);
        let export = Export::plan(&model, scheme, None).unwrap();
        export.write(&output.path().join(scheme.name()), |_| ()).unwrap();
    }
}

fn do_everything() {
    run_every_operation();
    read_and_quantise_checkpoints();
}

/// One test, since its first part needs a program that has not used rayon yet.
#[test]
fn a_forked_child_works() {
    // Work that is too small to be shared out would not hang, but it would start the global pool.
    in_child("a child of a fresh parent", || {
        do_everything();
        rayon::ThreadPoolBuilder::new().build_global().expect("some parallel work is outside `threads::run`");
    });
    do_everything();
    in_child("a child of a parent that has threads", || {
        do_everything();
        in_child("a grandchild", do_everything);
    });
}
