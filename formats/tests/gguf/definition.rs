//! Each quantised type from its definition, a weight at a time in f64. It shares nothing with the reader.

use lowbit_formats::f16;

#[derive(Debug, Clone, Copy)]
pub struct Type {
    pub name: &'static str,
    pub id: u32,
    /// In a block.
    pub weights: usize,
    pub bytes: usize,
    /// Where a block's f16 fields start.
    pub halves: &'static [usize],
}

const fn of(name: &'static str, id: u32, weights: usize, bytes: usize, halves: &'static [usize]) -> Type {
    Type { name, id, weights, bytes, halves }
}

pub const TYPES: &[Type] = &[
    of("Q4_0", 2, 32, 18, &[0]),
    of("Q4_1", 3, 32, 20, &[0, 2]),
    of("Q5_0", 6, 32, 22, &[0]),
    of("Q5_1", 7, 32, 24, &[0, 2]),
    of("Q8_0", 8, 32, 34, &[0]),
    of("Q2_K", 10, 256, 84, &[80, 82]),
    of("Q3_K", 11, 256, 110, &[108]),
    of("Q4_K", 12, 256, 144, &[0, 2]),
    of("Q5_K", 13, 256, 176, &[0, 2]),
    of("Q6_K", 14, 256, 210, &[208]),
    of("IQ4_NL", 20, 32, 18, &[0]),
    of("IQ4_XS", 23, 256, 136, &[0]),
    of("TQ2_0", 35, 256, 66, &[64]),
    of("MXFP4", 39, 32, 17, &[]),
];

const LEVELS: [f64; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

impl Type {
    /// Weight `i` of a block.
    pub fn weight(&self, block: &[u8], i: usize) -> f64 {
        let half =
            |which: usize| f16::from_le_bytes([0, 1].map(|byte| block[self.halves[which] + byte])).to_f64();
        // Field `at` of those that start at the byte `first`, in runs of `run` bytes.
        let field = |first: usize, bits: usize, run: usize, at: usize| {
            let (whole_runs, within) = (at / (run * 8 / bits), at % (run * 8 / bits));
            let byte = usize::from(block[first + whole_runs * run + within % run]);
            (byte / (1 << (within / run * bits)) % (1 << bits)) as f64
        };
        let six_bits = |q: f64| {
            let (c, j) = (&block[4..16], i / 32);
            let [s, t] = match j {
                0..4 => [c[j] % 64, c[j + 4] % 64],
                _ => [c[j + 4] % 16 + 16 * (c[j - 4] / 64), c[j + 4] / 16 + 16 * (c[j] / 64)],
            };
            half(0) * f64::from(s) * q - half(1) * f64::from(t)
        };
        match self.name {
            "Q4_0" => half(0) * (field(2, 4, 16, i) - 8.0),
            "Q4_1" => half(0) * field(4, 4, 16, i) + half(1),
            "Q5_0" => half(0) * (field(6, 4, 16, i) + 16.0 * field(2, 1, 1, i) - 16.0),
            "Q5_1" => half(0) * (field(8, 4, 16, i) + 16.0 * field(4, 1, 1, i)) + half(1),
            "Q8_0" => half(0) * f64::from(block[2 + i] as i8),
            "Q2_K" => {
                half(0) * f64::from(block[i / 16] % 16) * field(16, 2, 32, i)
                    - half(1) * f64::from(block[i / 16] / 16)
            }
            "Q3_K" => {
                let s = field(96, 4, 8, i / 16) + 16.0 * field(104, 2, 4, i / 16);
                half(0) * (s - 32.0) * (field(32, 2, 32, i) + 4.0 * field(0, 1, 32, i) - 4.0)
            }
            "Q4_K" => six_bits(field(16, 4, 32, i)),
            "Q5_K" => six_bits(field(48, 4, 32, i) + 16.0 * field(16, 1, 32, i)),
            "Q6_K" => {
                half(0)
                    * f64::from(block[192 + i / 16] as i8)
                    * (field(0, 4, 64, i) + 16.0 * field(128, 2, 32, i) - 32.0)
            }
            "IQ4_NL" => half(0) * LEVELS[field(2, 4, 16, i) as usize],
            "IQ4_XS" => {
                let s = field(4, 4, 1, i / 32) + 16.0 * field(2, 2, 1, i / 32);
                half(0) * (s - 32.0) * LEVELS[field(8, 4, 16, i) as usize]
            }
            "TQ2_0" => half(0) * (field(0, 2, 32, i) - 1.0),
            "MXFP4" => {
                let code = field(1, 4, 16, i) as usize;
                let size =
                    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * 2f64.powi(i32::from(block[0]) - 127);
                if code < 8 { size } else { -size }
            }
            other => unreachable!("{other}"),
        }
    }
}
