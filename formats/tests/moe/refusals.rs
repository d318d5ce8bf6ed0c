//! Blocks and calls that do not fit together.

use lowbit_formats::cases::{MoeCase, MoeSpec, Op};
use lowbit_formats::moe::{Expert, Gating, MoeWeights, Router, Selection, SharedExpert};
use lowbit_formats::op::{Choices, Ids, Matrix, MatrixMut, MoeOperation, RmsNorm};
use lowbit_formats::reference::{self, MoeReference};
use lowbit_formats::{DType, E4m3, Error, PlainWeights, bf16, cpu};

use crate::model::assert_error;
use crate::{plain, scalar_expert};

fn zeros(shape: [usize; 2]) -> PlainWeights {
    plain(shape, &vec![0.0; shape[0] * shape[1]])
}

fn expert(hidden: usize, width: usize) -> Expert {
    let [gate, up, down] =
        [[width, hidden], [width, hidden], [hidden, width]].map(|shape| zeros(shape).into());
    Expert::new(gate, up, down).unwrap()
}

#[test]
fn weights_that_do_not_fit_are_refused() {
    let of_shapes = |shapes: [[usize; 2]; 3]| {
        let [gate, up, down] = shapes.map(|shape| zeros(shape).into());
        Expert::new(gate, up, down)
    };
    assert_error(of_shapes([[2, 3], [2, 4], [3, 2]]), &["up must be [2, 3]", "[2, 4]"]);
    assert_error(of_shapes([[2, 3], [2, 3], [2, 3]]), &["down must be [3, 2]"]);
    assert_error(MoeWeights::new(Vec::new()), &["number of experts is 0"]);
    assert_error(MoeWeights::new(vec![expert(1, 1); 1025]), &["1025", "1024"]);
    assert_error(MoeWeights::new(vec![expert(3, 2), expert(3, 4)]), &["expert 1", "inner width of 4"]);
    assert_error(MoeWeights::lazy([2, 0, 2], |_| Ok(expert(3, 2))), &["is 0"]);
    assert_error(
        MoeWeights::lazy([2, 4, 2], |_| Ok(expert(3, 2))).unwrap().load(),
        &["expert 0", "hidden size of 3"],
    );

    let block = || MoeWeights::new(vec![expert(3, 2); 2]).unwrap();
    let router = Router::new(zeros([3, 3]), Selection::softmax(1, true)).unwrap();
    assert_error(block().with_router(router), &["router", "[3, 3]", "[2, 3]"]);
    assert_error(block().with_shared(SharedExpert::new(expert(4, 2))), &["shared expert", "4", "3"]);
    assert_error(SharedExpert::gated(expert(3, 2), zeros([2, 3])), &["gate", "[1, 3]"]);
    assert_error(SharedExpert::gated(expert(1, 2), plain([1, 1], &[f32::NAN])), &["gate is NaN"]);
    for (limit, alpha) in [(f32::NAN, 1.0), (-1.0, 1.0), (7.0, 0.0), (7.0, f32::INFINITY)] {
        assert_error(block().with_gating(Gating::Clamped { limit, alpha }), &["above zero"]);
    }
}

#[test]
fn a_scheme_that_cannot_choose_is_refused() {
    type Change = fn(&mut Selection);
    let changes: [(Change, &str); 12] = [
        (|scheme| scheme.top_k = 0, "must be from 1 to 6"),
        (|scheme| scheme.top_k = 7, "must be from 1 to 6"),
        (|scheme| scheme.scale = f32::NAN, "scale is NaN"),
        (|scheme| scheme.correction = Some(vec![0.0; 5]), "correction has 5 elements"),
        (|scheme| scheme.correction = Some(vec![f32::INFINITY; 6]), "correction is inf"),
        (|scheme| scheme.groups = 0, "into 0 equal groups"),
        (|scheme| scheme.groups = 4, "into 4 equal groups"),
        (|scheme| scheme.kept_groups = 0, "kept is 0"),
        (|scheme| scheme.kept_groups = 2, "kept is 2"),
        (|scheme| scheme.groups = 6, "best two"),
        (|scheme| scheme.groups = 3, "hold only 2 experts"),
        (|scheme| (scheme.scoring, scheme.groups) = (Selection::softmax(1, true).scoring, 2), "only sigmoid"),
    ];
    for (change, words) in changes {
        let mut selection = Selection::sigmoid(3, true);
        change(&mut selection);
        assert_error(Router::new(zeros([6, 2]), selection), &[words]);
    }
    let not_finite = plain([2, 2], &[0.0, 0.0, 0.0, f32::NAN]);
    assert_error(
        Router::new(not_finite, Selection::softmax(1, true)),
        &["element 3 of the router's weights"],
    );
}

/// The CPU and the reference must give one error, and y must stay as it was.
#[track_caller]
fn refusal(operation: &MoeOperation) -> Result<(), Error> {
    let mut y = [7f32; 2];
    let error = cpu::run_moe(operation, MatrixMut::new(&mut y, [2, 1]).unwrap()).unwrap_err();
    assert_eq!(y, [7.0; 2]);
    assert_eq!(MoeReference::new(operation, DType::F32).run().unwrap_err(), error);
    Err(error)
}

#[test]
fn a_call_that_does_not_fit_is_refused() {
    let block = MoeWeights::new(vec![scalar_expert(1.0, 1.0, 1.0); 3]).unwrap();
    let (ones, norm) = ([bf16::ONE; 4], RmsNorm::new(&[1.0; 2], 0.0).unwrap());
    let [x, wide] = [1, 2].map(|columns| Matrix::new(&ones, [2, columns]).unwrap());
    assert_error(refusal(&MoeOperation::new(&block, x)), &["no router"]);

    let routed = |ids, weights: &'static [f32], top_k| {
        let mut operation = MoeOperation::new(&block, x);
        operation.choices = Some(Choices::new(ids, weights, top_k));
        operation
    };
    for (ids, words) in [
        (Ids::I32(&[0, 1, 2, 3]), "row 1, column 1 is 3, but must be from -1 to 2"),
        (Ids::I32(&[0, -2, 0, 0]), "row 0, column 1 is -2"),
        (Ids::U32(&[0, 0, u32::MAX - 1, 0]), "is 4294967294"),
        (Ids::I64(&[1 << 32, 0, 0, 0]), "is 4294967296"),
        (Ids::I64(&[u32::MAX as i64, 0, 0, 0]), "is 4294967295"),
        (Ids::I32(&[0; 3]), "expert ids has 3 elements"),
    ] {
        assert_error(refusal(&routed(ids, &[1.0; 4], 2)), &[words]);
    }
    assert_error(refusal(&routed(Ids::I32(&[0; 4]), &[1.0; 5], 2)), &["expert weights has 5 elements"]);
    assert_error(refusal(&routed(Ids::I32(&[]), &[], 0)), &["top_k", "is 0"]);

    let right = routed(Ids::I32(&[0, 2]), &[1.0; 2], 1);
    let changed = |x, c, beta, norm| {
        let mut operation = right;
        (operation.x, operation.c, operation.beta, operation.norm) = (x, c, beta, norm);
        refusal(&operation)
    };
    let quantised = Matrix::new(&[E4m3::ZERO; 2], [2, 1]).unwrap();
    assert_error(changed(wide, None, 0.0, None), &["x has the shape [2, 2]"]);
    assert_error(changed(quantised, None, 0.0, None), &["x is e4m3", "f16 or bf16"]);
    assert_error(changed(x, Some(wide), 1.0, None), &["c has the shape [2, 2]"]);
    assert_error(changed(x, Some(quantised), 1.0, None), &["c is e4m3"]);
    assert_error(changed(x, None, 1.0, None), &["needs c"]);
    assert_error(changed(x, Some(x), f32::NAN, None), &["beta is NaN"]);
    assert_error(changed(x, None, 0.0, Some(&norm)), &["norm's weight has 2 elements"]);
    assert_error(cpu::run_moe(&right, MatrixMut::new(&mut [0f32; 2], [1, 2]).unwrap()), &["y has the shape"]);
    assert_error(cpu::run_moe(&right, MatrixMut::new(&mut [0i32; 2], [2, 1]).unwrap()), &["y is i32"]);

    let router = Router::new(zeros([3, 1]), Selection::softmax(1, true)).unwrap();
    assert_error(cpu::route(&router, wide, None), &["x has the shape"]);
    assert_error(reference::routing(&router, x, Some(&norm)), &["norm's weight"]);
}

#[test]
fn an_expert_that_cannot_be_read_leaves_y_alone() {
    let read =
        |id| if id == 0 { Ok(scalar_expert(1.0, 1.0, 1.0)) } else { Err(Error::Invalid("gone".into())) };
    let block = MoeWeights::lazy([2, 1, 1], read).unwrap();
    let mut operation = MoeOperation::new(&block, Matrix::new(&[bf16::ONE; 2], [2, 1]).unwrap());
    operation.choices = Some(Choices::new(Ids::I32(&[0, 1]), &[1.0; 2], 1));
    assert_error(refusal(&operation), &["gone"]);
}

#[test]
fn a_case_that_cannot_be_made_is_refused() {
    for (shape, experts, words) in [
        ([1, 8, 8], [0, 1], "number of experts"),
        ([1, 8, 8], [2, 3], "top_k"),
        ([1, 0, 8], [2, 1], "is 0"),
        ([usize::MAX, 8, 8], [2, 1], "M (tokens)"),
        ([1, 1 << 14, 1 << 14], [1024, 1], "largest tensor"),
    ] {
        assert_error(MoeCase::generate(&MoeSpec::new(Op::Int4, shape, experts, 0)), &[words]);
    }
}
