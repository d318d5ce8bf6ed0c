//! `mma` and wgmma, against plain sums over the logical matrices.

use lowbit_kernels::conformance::WGMMA_INPUT;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::case::{Case, Want, random, swizzled};
use crate::number::{BF16, E4M3, F16, Format, TF32};

/// The bytes of a row of A that one instruction takes.
const STEP_BYTES: usize = 32;

const WGMMA_PROBES: [(&str, Kind); 9] = [
    ("probe_wgmma_f16", Kind::F16),
    ("probe_wgmma_f16_shared", Kind::F16),
    ("probe_wgmma_bf16", Kind::Bf16),
    ("probe_wgmma_bf16_shared", Kind::Bf16),
    ("probe_wgmma_i8", Kind::S8),
    ("probe_wgmma_i8_shared", Kind::S8),
    ("probe_wgmma_e4m3", Kind::E4m3),
    ("probe_wgmma_e4m3_fragment", Kind::E4m3),
    ("probe_wgmma_sparse", Kind::Sparse),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    F16,
    Bf16,
    S8,
    E4m3,
    Sparse,
    Tf32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Data {
    /// Small whole numbers, whose sums are exact; for s8, any numbers.
    Whole,
    /// Sums that are rounded, in a way that PTX leaves open.
    Real,
}

impl Kind {
    fn format(self) -> Option<Format> {
        [Some(F16), Some(BF16), None, Some(E4M3), Some(E4M3), Some(TF32)][self as usize]
    }

    fn bytes(self) -> usize {
        self.format().map_or(1, |format| format.bits.next_power_of_two() as usize / 8)
    }

    fn value(self, code: u32) -> f64 {
        self.format().map_or(f64::from(code as i8), |format| format.value(code))
    }

    fn draw(self, data: Data, random: &mut StdRng) -> u32 {
        match (self.format(), data) {
            (None, _) => random.random_range(0..256),
            (Some(format), Data::Whole) => format.round(random.random_range(-4..=4).into()),
            (Some(format), Data::Real) => format.round(random.random_range(-4.0..4.0)),
        }
    }

    fn row_bytes(self, codes: &[u32]) -> Vec<u8> {
        let unused = self.format().map_or(0, |format| format.bits.next_power_of_two() - format.bits);
        codes.iter().flat_map(|code| (code << unused).to_le_bytes().into_iter().take(self.bytes())).collect()
    }
}

/// `c + a * transpose(b)`. Rows hold codes; a sparse A holds only its kept ones.
struct Problem {
    kind: Kind,
    data: Data,
    a: Vec<Vec<u32>>,
    /// The column of each code of A.
    columns: Vec<Vec<usize>>,
    b: Vec<Vec<u32>>,
    c: Vec<Vec<i32>>,
}

impl Problem {
    fn random(kind: Kind, data: Data, [rows, width, steps]: [usize; 3]) -> Self {
        let (stored, mut random) = (steps * STEP_BYTES / kind.bytes(), random());
        let depth = if kind == Kind::Sparse { 2 * stored } else { stored };
        let mut matrix = |rows, length| -> Vec<Vec<u32>> {
            (0..rows).map(|_| (0..length).map(|_| kind.draw(data, &mut random)).collect()).collect()
        };
        let (a, b) = (matrix(rows, stored), matrix(width, depth));
        let mut kept = || -> Vec<usize> {
            let pairs = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];
            (0..depth)
                .step_by(4)
                .flat_map(|first| pairs.choose(&mut random).unwrap().map(|i| first + i))
                .collect()
        };
        let columns =
            (0..rows).map(|_| if kind == Kind::Sparse { kept() } else { (0..depth).collect() }).collect();
        // Integer sums start near the limit, to show that they wrap.
        let starts = if kind == Kind::S8 { i32::MAX - 100_000..=i32::MAX } else { -100..=100 };
        let c =
            (0..rows).map(|_| (0..width).map(|_| random.random_range(starts.clone())).collect()).collect();
        Self { kind, data, a, columns, b, c }
    }

    fn start_bits(&self, [row, column]: [usize; 2]) -> u32 {
        let start = self.c[row][column];
        if self.kind == Kind::S8 { start as u32 } else { (start as f32).to_bits() }
    }

    fn wants(&self, places: &[[usize; 2]], add: bool) -> Vec<Want> {
        let values = |rows: &[Vec<u32>]| -> Vec<Vec<f64>> {
            rows.iter().map(|row| row.iter().map(|&code| self.kind.value(code)).collect()).collect()
        };
        let (a, b) = (values(&self.a), values(&self.b));
        let want = |&[row, column]: &[usize; 2]| {
            let mut exact = if add { f64::from(self.c[row][column]) } else { 0.0 };
            let mut largest = exact.abs();
            for (a, &k) in a[row].iter().zip(&self.columns[row]) {
                exact += a * b[column][k];
                largest = largest.max((a * b[column][k]).abs()).max(exact.abs());
            }
            // Each term and each sum may be cut to the accumulator's fraction bits.
            let fraction_bits = if self.kind.bytes() == 1 { 13 } else { 23 };
            match (self.kind, self.data) {
                (Kind::S8, _) => Want::Bits(exact as i64 as u32),
                (_, Data::Whole) => Want::float(exact as f32),
                (_, Data::Real) => Want::Near {
                    exact,
                    bound: (a[row].len() + 4) as f64 * largest / f64::from(1 << fraction_bits),
                },
            }
        };
        places.iter().map(want).collect()
    }

    /// A thread's four registers of A.
    fn fragment(&self, thread: usize, step: usize) -> Vec<u8> {
        let register = |(down, across): (usize, usize)| {
            let row = self.kind.row_bytes(&self.a[top_row(thread) + down]);
            row[step * STEP_BYTES + across + 4 * (thread % 4)..][..4].to_vec()
        };
        [(0, 0), (8, 0), (0, 16), (8, 16)].into_iter().flat_map(register).collect()
    }

    fn metadata(&self, thread: usize, step: usize) -> u32 {
        let kept =
            &self.columns[top_row(thread) + 8 * (thread & 1)][32 * step + 16 * (thread >> 1 & 1)..][..16];
        kept.iter().rev().fold(0, |word, column| word << 2 | (column % 4) as u32)
    }
}

fn top_row(thread: usize) -> usize {
    16 * (thread >> 5) + (thread >> 2 & 7)
}

/// The row and column of each output word: groups of eight columns, then threads, then their four sums.
fn places(threads: usize, width: usize) -> Vec<[usize; 2]> {
    let four = move |first: usize, thread: usize| {
        [[0, 0], [0, 1], [8, 0], [8, 1]]
            .map(|[down, across]| [top_row(thread) + down, first + 2 * (thread & 3) + across])
    };
    (0..width).step_by(8).flat_map(|first| (0..threads).flat_map(move |thread| four(first, thread))).collect()
}

fn describe(places: Vec<[usize; 2]>) -> Box<dyn Fn(usize) -> String> {
    Box::new(move |word| format!("row and column {:?}", places[word]))
}

fn mma(kind: Kind, data: Data) -> Case {
    let (problem, places) = (Problem::random(kind, data, [16, 8, 1]), places(32, 8));
    let mut input = Vec::new();
    for lane in 0..32 {
        input.extend(problem.fragment(lane, 0));
        input.extend(
            places[4 * lane..][..4].iter().flat_map(|&place| problem.start_bits(place).to_le_bytes()),
        );
        let b = kind.row_bytes(&problem.b[lane / 4]);
        input.extend([&b[4 * (lane % 4)..][..4], &b[16 + 4 * (lane % 4)..][..4], &[0; 8]].concat());
    }
    let mut case =
        Case::new(format!("mma {kind:?} {data:?}"), "probe_mma", 32, input, problem.wants(&places, true));
    (case.params.variant, case.describe) = (kind as u32, describe(places));
    case
}

/// Lays rows out under a swizzle, or as 8 x 16-byte core matrices for width 0, and returns each half's descriptor.
fn lay_out(shared: &mut Vec<u8>, kind: Kind, rows: &[Vec<u32>], width: usize) -> [u64; 2] {
    let (start, length) = (shared.len().next_multiple_of(1024), rows[0].len() * kind.bytes());
    // A row longer than the swizzle goes on in a second tile, and a shorter one lies at the end of its row.
    let skipped = width.saturating_sub(length);
    let place = |row: usize, byte: usize| match width {
        0 => start + row / 8 * 8 * length + byte / 16 * 128 + row % 8 * 16 + byte % 16,
        _ => start + byte / width * rows.len() * width + swizzled(row, skipped + byte % width, width),
    };
    shared.resize(start + rows.len() * length.max(width), 0xff);
    for (row, codes) in rows.iter().enumerate() {
        kind.row_bytes(codes)
            .into_iter()
            .enumerate()
            .for_each(|(byte, value)| shared[place(row, byte)] = value);
    }
    let mode = [0, 128, 64, 32].iter().position(|&mode| mode == width).unwrap();
    let (leading, stride) = if width == 0 { (128, 8 * length) } else { (0, 8 * width) };
    [0, length / 2]
        .map(|byte| (place(0, byte) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62) as u64)
}

fn wgmma(
    entry: &'static str,
    note: &str,
    problem: &Problem,
    [a_swizzle, b_swizzle]: [usize; 2],
    add: bool,
) -> Case {
    let (kind, width, mut shared) = (problem.kind, problem.b.len(), Vec::new());
    let a = lay_out(&mut shared, kind, &problem.a, a_swizzle);
    let b = lay_out(&mut shared, kind, &problem.b, b_swizzle);
    let (places, each_step) = (places(128, width), || (0..256).map(|index| (index / 2, index % 2)));

    let mut input: Vec<u8> = each_step().flat_map(|(thread, step)| problem.fragment(thread, step)).collect();
    if kind == Kind::Sparse {
        input.extend(each_step().flat_map(|(thread, step)| problem.metadata(thread, step).to_le_bytes()));
    }
    input.resize(WGMMA_INPUT[2] as usize, 0);
    input.extend(places.iter().flat_map(|&place| problem.start_bits(place).to_le_bytes()));
    input.resize(WGMMA_INPUT[3] as usize, 0);
    input.extend(&shared);

    let name = format!("{entry} {note}, N = {width}, swizzles {a_swizzle} and {b_swizzle}, add = {add}");
    let mut case = Case::new(name, entry, 128, input, problem.wants(&places, add));
    (case.params.bytes, case.config.shared_bytes) = (shared.len() as u32, shared.len() as u32);
    (case.params.sums, case.params.add) = (width as u32 / 2, add.into());
    (case.params.descriptors, case.describe) = ([[a[0], b[0]], [a[1], b[1]]], describe(places));
    case
}

/// A quarter of the table of every e4m3 code times every other, with one product in each sum.
fn e4m3_table(entry: &'static str, quarter: u32) -> Case {
    let mut problem = Problem::random(Kind::E4m3, Data::Whole, [64, 256, 2]);
    for (rows, first) in [(&mut problem.a, 64 * quarter), (&mut problem.b, 0)] {
        for (row, code) in rows.iter_mut().zip(first..) {
            row.fill(0);
            row[37] = code;
        }
    }
    wgmma(entry, &format!("codes from {}", 64 * quarter), &problem, [128, 128], false)
}

/// A NaN in B reaches only the rows that keep its position.
fn sparse_nan() -> Case {
    let mut problem = Problem::random(Kind::Sparse, Data::Whole, [64, 8, 2]);
    problem.b[3][70] = 0x7f;
    wgmma("probe_wgmma_sparse", "with a NaN", &problem, [64, 128], true)
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![mma(Kind::S8, Data::Whole)];
    for kind in [Kind::F16, Kind::Bf16, Kind::E4m3, Kind::Tf32] {
        cases.extend([mma(kind, Data::Whole), mma(kind, Data::Real)]);
    }
    for (entry, kind) in WGMMA_PROBES {
        // The sparse instruction's B is too deep for the narrowest swizzle.
        let narrowest = if kind == Kind::Sparse { 64 } else { 32 };
        let swizzles = [[128, 128], [0, 0], [32, narrowest], [64, 64], [128, 128], [64, 128]];
        for (index, swizzles) in swizzles.into_iter().enumerate() {
            let problem = Problem::random(kind, Data::Whole, [64, 8 << index, 2]);
            cases.push(wgmma(entry, "whole", &problem, swizzles, index % 2 == 0));
        }
        let between = (72..=168).step_by(16).filter(|&width| match entry {
            "probe_wgmma_f16_shared" | "probe_wgmma_bf16_shared" => width == 104,
            _ => entry == "probe_wgmma_e4m3",
        });
        for width in [48, 80, 96, 112, 144, 160, 176, 192, 208, 224].into_iter().chain(between) {
            cases.push(wgmma(
                entry,
                "whole",
                &Problem::random(kind, Data::Whole, [64, width, 2]),
                [128, 128],
                true,
            ));
        }
        if kind != Kind::S8 {
            cases.push(wgmma(
                entry,
                "real",
                &Problem::random(kind, Data::Real, [64, 16, 2]),
                [128, 128],
                true,
            ));
        }
    }
    for entry in ["probe_wgmma_e4m3", "probe_wgmma_e4m3_fragment"] {
        cases.extend((0..4).map(|quarter| e4m3_table(entry, quarter)));
    }
    cases.push(sparse_nan());
    cases
}
