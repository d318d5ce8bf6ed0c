//! The reference of a layer with a norm must accept what correct kernels give, and no wrong norm.

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::{Matrix, MatrixMut, Operation, RmsNorm};
use lowbit_formats::reference::Reference;
use lowbit_formats::{DType, PlainWeights, Weights, bf16, cpu};

fn run(case: &Case, norm: &RmsNorm) -> Vec<bf16> {
    let [m, n] = case.output_shape();
    let mut y = vec![bf16::NAN; m * n];
    cpu::run_normed(&case.operation(), norm, MatrixMut::new(&mut y, [m, n]).unwrap()).unwrap();
    y
}

#[test]
fn a_known_row_has_its_known_value() {
    let weights = Weights::from(PlainWeights::new([1, 2], vec![1f32, 10.0]).unwrap());
    let operation = Operation::new(&weights, Matrix::new(&[3f32, -1.0], [1, 2]).unwrap());
    // The mean square is 5, so the root is 3, and the row becomes [1 * 2, -1/3 * 6].
    let norm = RmsNorm::one_plus(&[1.0, 5.0], 4.0).unwrap();
    let expected = Reference::new(&operation, DType::F32).rms_norm(&norm).run().unwrap();
    assert!((expected.value(0, 0).unwrap() + 18.0).abs() < 1e-12);
    let mut y = [0f32];
    cpu::run_normed(&operation, &norm, MatrixMut::new(&mut y, [1, 1]).unwrap()).unwrap();
    expected.check(&y).unwrap();
    assert!(expected.check(&[-18.001f32]).is_err());
}

#[test]
fn a_slightly_wrong_norm_is_caught() {
    for (&op, k) in Op::ALL.iter().flat_map(|op| [(op, 200), (op, 4096)]) {
        let mut case = Case::generate(&Spec::new(op, [8, 64, k], Data::Real, 5).normed()).unwrap();
        let gains = case.norm.take().unwrap().gains().to_vec();
        let right = RmsNorm::new(&gains, 0.25).unwrap();
        case.norm = Some(right.clone());
        let expected = case.expected().unwrap();
        expected.check(&run(&case, &right)).unwrap();

        let edited = |edit: &dyn Fn(usize, f32) -> f32| {
            RmsNorm::new(&Vec::from_iter(gains.iter().enumerate().map(|(at, &gain)| edit(at, gain))), 0.25)
        };
        let wrong = [
            ("2% too large", edited(&|_, gain| 1.02 * gain)),
            ("a lost vector", edited(&|at, gain| if at < k - 8 { gain } else { 0.0 })),
            ("the neighbours' weights", edited(&|at, _| gains[at ^ 1])),
            ("no epsilon", RmsNorm::new(&gains, 0.0)),
            ("one added", RmsNorm::one_plus(&gains, 0.25)),
        ];
        for (fault, norm) in wrong {
            assert!(expected.check(&run(&case, &norm.unwrap())).is_err(), "{fault} passes {}", case.spec);
        }
    }
}

/// A kernel may round `x * w` to bf16, whatever x's type, and apply the root to its sums.
#[test]
fn one_rounding_to_bf16_before_the_root_is_within_the_bound() {
    for (shape @ [_, n, k], seed) in [[1, 1, 1], [4, 32, 3], [4, 32, 4096]].into_iter().zip(0..) {
        for (x, data) in [(DType::F16, Data::Real), (DType::Bf16, Data::Real), (DType::F16, Data::Exact)] {
            let mut spec = Spec::new(Op::Int8, shape, data, seed).normed();
            (spec.x, spec.y) = (x, DType::F32);
            let mut case = Case::generate(&spec).unwrap();
            if data == Data::Exact {
                // Every product then rounds by the same share, and by nearly the most that one can.
                case.norm = Some(RmsNorm::new(&vec![1.0039; k], 0.0).unwrap());
            }
            let norm = case.norm.as_ref().unwrap();
            let (mut y, mut token) = (Vec::new(), vec![0.0; k]);
            for row in 0..shape[0] {
                case.x.as_matrix().read_row(row, &mut token);
                let mean = token.iter().map(|x| x * x).sum::<f32>() / k as f32 + norm.epsilon();
                let rounded = || token.iter().zip(norm.gains()).map(|(x, w)| bf16::from_f32(x * w).to_f64());
                let dot =
                    |channel| rounded().zip(case.weights[0].dequantize_row(channel)).map(|(x, w)| x * w);
                let root = mean.sqrt().max(f32::MIN_POSITIVE);
                y.extend((0..n).map(|channel| dot(channel).sum::<f64>() as f32 / root));
            }
            case.expected().unwrap().check(&y).unwrap_or_else(|error| panic!("{spec}: {error}"));
        }
    }
}

#[test]
fn a_norm_that_does_not_fit_is_refused() {
    let mut spec = Spec::new(Op::Fp8, [2, 4, 8], Data::Real, 0);
    for (x, length, words) in [(DType::Bf16, 9, "has 9 elements"), (DType::E4m3, 8, "quantised already")] {
        spec.x = x;
        let (case, norm) = (Case::generate(&spec).unwrap(), RmsNorm::new(&vec![1.0; length], 0.0).unwrap());
        let (operation, mut y) = (case.operation(), [bf16::ZERO; 8]);
        let errors = [
            cpu::run_normed(&operation, &norm, MatrixMut::new(&mut y, [2, 4]).unwrap()).unwrap_err(),
            Reference::new(&operation, DType::Bf16).rms_norm(&norm).run().unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().contains(words)), "{errors:?}");
    }
}
