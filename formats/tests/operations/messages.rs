//! The program shows the library's messages too, so they name no method.

use lowbit_formats::DType;
use lowbit_formats::op::Matrix;
use lowbit_formats::reference::Gemm;

#[test]
fn an_all_zero_reference_suggests_no_method() {
    let [zero, one] = [&[0f32], &[1f32]].map(|value| Matrix::new(value, [1, 1]).unwrap());
    let message = Gemm::new(zero, one).run(DType::F32).unwrap().check(&[0f32]).unwrap_err().to_string();
    assert!(message.contains("all zero") && !message.contains("allow_all_zero"), "{message}");
}
