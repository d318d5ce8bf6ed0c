//! Rows of a quantised table.

use lowbit_formats::op::{Ids, MatrixMut};
use lowbit_formats::quantize::{Scheme, quantize};
use lowbit_formats::{E4m3, PlainWeights, Weights, bf16, cpu};

use crate::model::assert_error;

fn table([n, k]: [usize; 2]) -> PlainWeights {
    let values = Vec::from_iter((0..n * k).map(|at| (at as f32 * 0.37).sin() * (1 + at / k) as f32));
    PlainWeights::new([n, k], values).unwrap().with_bias(vec![100.0; n]).unwrap()
}

#[test]
fn every_format_gives_the_rows_that_the_reference_does() {
    const K: usize = 300;
    let plain = table([11, K]);
    // More tokens than are decoded at once.
    let ids = Vec::from_iter((0..1000).map(|token| token * token % 11));
    let quantized = Scheme::ALL.iter().copied().map(|scheme| quantize(&plain, scheme, None).unwrap());
    for weights in quantized.chain([plain.clone().into()]) {
        let mut y = vec![f32::NAN; ids.len() * K];
        cpu::embed(&weights, Ids::I64(&ids), MatrixMut::new(&mut y, [ids.len(), K]).unwrap()).unwrap();
        for (row, &id) in y.chunks(K).zip(&ids) {
            let expected =
                Vec::from_iter(weights.dequantize_row(id as usize).into_iter().map(|value| value as f32));
            assert_eq!(row, expected, "{}", weights.format_name());
        }
        let mut rounded = vec![bf16::NAN; K];
        cpu::embed(&weights, Ids::I32(&[1]), MatrixMut::new(&mut rounded, [1, K]).unwrap()).unwrap();
        assert!(rounded.into_iter().eq(y[K..2 * K].iter().copied().map(bf16::from_f32)));
    }
}

#[test]
fn bad_look_ups_are_refused_and_write_nothing() {
    let (weights, mut y) = (Weights::from(table([3, 2])), [7f32; 4]);
    let mut look_up = |ids| cpu::embed(&weights, ids, MatrixMut::new(&mut y, [2, 2]).unwrap());
    assert_error(look_up(Ids::I32(&[0, 3])), &["token 1", "id 3", "3 rows"]);
    assert_error(look_up(Ids::I64(&[0, -1])), &["id -1"]);
    assert_error(look_up(Ids::U32(&[0, u32::MAX])), &["id 4294967295"]);
    assert_error(look_up(Ids::U32(&[0])), &["needs [1, 2]"]);
    assert_eq!(y, [7.0; 4]);
    assert_error(
        cpu::embed(&weights, Ids::U32(&[0]), MatrixMut::new(&mut [E4m3::ZERO; 2], [1, 2]).unwrap()),
        &["y is e4m3"],
    );
    cpu::embed(&weights, Ids::U32(&[]), MatrixMut::new(&mut y[..0], [0, 2]).unwrap()).unwrap();
}
