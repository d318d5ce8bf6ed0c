//! Writes each format from its definition, an element at a time, sharing nothing with the readers.

use lowbit_formats::E4m3;
use lowbit_formats::checkpoint::Dtype::{self, BF16, F8_E4M3, F16, F32, I8, I32, I64, U8};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::model::{Model, Tensor};

/// All of an axis.
pub const WHOLE: usize = 1 << 20;
pub const WEIGHTS: &str = "config_groups/group_0/weights";
pub const INPUT: &str = "config_groups/group_0/input_activations";

fn table<T>([rows, columns]: [usize; 2], mut element: impl FnMut(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|at| element(at / columns, at % columns)).collect()
}

/// Packs `field(row, column, i)` for each of a word's fields.
fn pack(shape: [usize; 2], bits: usize, field: impl Fn(usize, usize, usize) -> i64) -> Tensor {
    let word = |row, column| (0..32 / bits).map(|i| field(row, column, i) << (i * bits)).sum::<i64>();
    Tensor::integers(I32, &shape, table(shape, word))
}

/// Random codes, with a scale and a zero point for each block of rows and columns.
#[derive(Clone)]
pub struct Sample {
    shape: [usize; 2],
    bits: usize,
    block: [usize; 2],
    grid: [usize; 2],
    codes: Vec<i64>,
    scales: Vec<f32>,
    zero_points: Vec<i64>,
    group_of: Vec<usize>,
    symmetric: bool,
    act_order: bool,
    scale_type: Dtype,
}

impl Sample {
    pub fn new(shape: [usize; 2], bits: usize, block: [usize; 2]) -> Self {
        Self::seeded(shape, bits, block, (shape[0] * 1000 + shape[1]) as u64)
    }

    /// Other codes, scales and zero points.
    pub fn reseeded(self, seed: u64) -> Self {
        Self::seeded(self.shape, self.bits, self.block, seed)
    }

    fn seeded(shape: [usize; 2], bits: usize, block: [usize; 2], seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let grid = [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
        Self {
            codes: table(shape, |_, _| rng.random_range(0..1 << bits)),
            scales: table(grid, |_, _| rng.random_range(1..128) as f32 / 64.0),
            zero_points: table(grid, |_, _| rng.random_range(0..1 << bits)),
            group_of: (0..shape[1]).map(|column| column / block[1]).collect(),
            symmetric: false,
            act_order: false,
            scale_type: F16,
            shape,
            bits,
            block,
            grid,
        }
    }

    pub fn symmetric(mut self) -> Self {
        self.zero_points.fill(1 << (self.bits - 1));
        Self { symmetric: true, ..self }
    }

    pub fn act_order(mut self) -> Self {
        self.group_of.shuffle(&mut StdRng::seed_from_u64(1));
        Self { act_order: true, ..self }
    }

    pub fn scales_in(self, scale_type: Dtype) -> Self {
        Self { scale_type, ..self }
    }

    fn middle(&self) -> i64 {
        1 << (self.bits - 1)
    }

    fn code(&self, row: usize, column: usize) -> i64 {
        if column < self.shape[1] { self.codes[row * self.shape[1] + column] } else { 0 }
    }

    fn zero_point(&self, row: usize, group: usize) -> i64 {
        if row < self.grid[0] { self.zero_points[row * self.grid[1] + group] } else { 0 }
    }

    fn scale(&self, row: usize, column: usize) -> f64 {
        self.scales[row / self.block[0] * self.grid[1] + self.group_of[column]].into()
    }

    fn int_model(&self, settings: Value) -> Model {
        Model::new(settings, self.shape, |row, column| {
            let zero_point = self.zero_point(row / self.block[0], self.group_of[column]);
            (self.code(row, column) - zero_point) as f64 * self.scale(row, column)
        })
    }

    fn group_size(&self) -> i64 {
        if self.block[1] == WHOLE { -1 } else { self.block[1] as i64 }
    }

    fn group_index(&self) -> Tensor {
        Tensor::integers(I32, &[self.shape[1]], self.group_of.iter().map(|&group| group as i64))
    }

    fn scale_grid(&self) -> Tensor {
        let shape = if self.block == [WHOLE; 2] { &[1][..] } else { &self.grid };
        Tensor::floats(self.scale_type, shape, &self.scales)
    }

    fn scales_by_group(&self) -> Tensor {
        let shape = [self.grid[1], self.grid[0]];
        Tensor::floats(
            self.scale_type,
            &shape,
            &table(shape, |group, row| self.scales[row * shape[0] + group]),
        )
    }

    pub fn gptq(&self, format: &str) -> Model {
        let ([n, k], bits, per_word) = (self.shape, self.bits, 32 / self.bits);
        let settings = json!({
            "quant_method": "gptq", "bits": bits, "group_size": self.group_size(), "sym": self.symmetric,
            "desc_act": self.act_order, "checkpoint_format": format,
        });
        // Summing fields that may be -1 borrows across the word, as version 1 does.
        let stored_zero =
            |group, word, i| self.zero_point(word * per_word + i, group) - i64::from(format == "gptq");
        self.int_model(settings)
            .with(
                "qweight",
                pack([k.div_ceil(per_word), n], bits, |word, row, i| self.code(row, word * per_word + i)),
            )
            .with("qzeros", pack([self.grid[1], n.div_ceil(per_word)], bits, stored_zero))
            .with("scales", self.scales_by_group())
            .with("g_idx", self.group_index())
    }

    pub fn awq(&self) -> Model {
        let [n, k] = self.shape;
        let row = |word: usize, nibble: usize| 8 * word + [0, 2, 4, 6, 1, 3, 5, 7][nibble];
        self.int_model(
            json!({"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group_size()}),
        )
        .with("qweight", pack([k, n / 8], 4, |column, word, i| self.code(row(word, i), column)))
        .with("qzeros", pack([self.grid[1], n / 8], 4, |group, word, i| self.zero_point(row(word, i), group)))
        .with("scales", self.scales_by_group())
    }

    fn compressed_settings(&self, format: &str, number: &str) -> Value {
        let mut weights = match self.block {
            [WHOLE, WHOLE] => json!({"strategy": "tensor"}),
            [1, WHOLE] => json!({"strategy": "channel"}),
            [1, size] => json!({"strategy": "group", "group_size": size}),
            block => json!({"strategy": "block", "block_structure": block}),
        };
        weights["type"] = number.into();
        weights["num_bits"] = self.bits.into();
        weights["symmetric"] = (self.symmetric || number == "float").into();
        weights["actorder"] = self.act_order.then_some("group").into();
        json!({
            "quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        })
    }

    pub fn pack_quantized(&self) -> Model {
        let ([n, k], bits, per_word) = (self.shape, self.bits, 32 / self.bits);
        let packed =
            pack([n, k.div_ceil(per_word)], bits, |row, word, i| self.code(row, word * per_word + i));
        let mut model = self
            .int_model(self.compressed_settings("pack-quantized", "int"))
            .with("weight_packed", packed)
            .with("weight_scale", self.scale_grid())
            .with("weight_shape", Tensor::integers(I64, &[2], [n as i64, k as i64]));
        if !self.symmetric {
            let point = |word, group, i| self.zero_point(word * per_word + i, group);
            model = model.with(
                "weight_zero_point",
                pack([self.grid[0].div_ceil(per_word), self.grid[1]], bits, point),
            );
        }
        if self.act_order { model.with("weight_g_idx", self.group_index()) } else { model }
    }

    pub fn with_unpacked_zero_points(&self) -> Model {
        let signed = self.zero_points.iter().map(|point| point - self.middle());
        self.pack_quantized().with("weight_zero_point", Tensor::integers(I8, &self.grid, signed))
    }

    /// A code as e4m3 bits, with zero in place of NaN.
    fn e4m3(&self, row: usize, column: usize) -> i64 {
        Some(self.code(row, column)).filter(|code| code & 0x7f != 0x7f).unwrap_or(0)
    }

    fn fp8_model(&self, settings: Value, value: impl Fn(usize, usize) -> i64) -> Model {
        let real = |row, column| f64::from(E4m3::from_bits(value(row, column) as u8).to_f32());
        Model::new(settings, self.shape, |row, column| real(row, column) * self.scale(row, column))
            .with("weight", Tensor::integers(F8_E4M3, &self.shape, table(self.shape, &value)))
    }

    pub fn float_quantized(&self) -> Model {
        self.float_quantized_from(|row, column| self.e4m3(row, column))
    }

    fn float_quantized_from(&self, value: impl Fn(usize, usize) -> i64) -> Model {
        self.fp8_model(self.compressed_settings("float-quantized", "float"), value)
            .set(INPUT, json!({"type": "float", "num_bits": 8, "dynamic": true, "strategy": "token"}))
            .with("weight_scale", self.scale_grid())
    }

    fn is_kept(&self, row: usize, column: usize) -> bool {
        let masks = [0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100];
        column < self.shape[1] && masks[(row + column / 4) % 6] >> (column % 4) & 1 == 1
    }

    /// Every fifth column is zero, whether it is kept or not.
    fn pruned(&self, row: usize, column: usize) -> i64 {
        if self.is_kept(row, column) && !column.is_multiple_of(5) { self.e4m3(row, column) } else { 0 }
    }

    pub fn sparse_stored_densely(&self) -> Model {
        self.float_quantized_from(|row, column| self.pruned(row, column))
            .set("sparsity_config", json!({"format": "dense", "sparsity_structure": "2:4"}))
    }

    pub fn sparse(&self) -> Model {
        let [n, k] = self.shape;
        let kept =
            table(self.shape, |row, column| self.is_kept(row, column).then(|| self.pruned(row, column)));
        let mask =
            |row, byte: usize| (0..8).map(|bit| i64::from(self.is_kept(row, byte * 8 + bit)) << bit).sum();
        self.sparse_stored_densely()
            .set("sparsity_config/format", "sparse-24-bitmask")
            .without("weight")
            .with("compressed", Tensor::integers(F8_E4M3, &[n, k / 2], kept.into_iter().flatten()))
            .with("bitmask", Tensor::integers(U8, &[n, k.div_ceil(8)], table([n, k.div_ceil(8)], mask)))
            .with("shape", Tensor::integers(I64, &[2, 1], [n as i64, k as i64]))
    }

    pub fn block_fp8(&self) -> Model {
        let block = (self.block[1] != WHOLE).then_some(self.block);
        let settings = json!({"quant_method": "fp8", "weight_block_size": block});
        self.fp8_model(settings, |row, column| self.e4m3(row, column))
            .with("weight_scale_inv", self.scale_grid())
    }

    pub fn block_fp8_that_divides(mut self) -> Model {
        self.scales.iter_mut().enumerate().for_each(|(at, scale)| *scale = 0.5f32.powi(at as i32 % 7));
        let divisors: Vec<f32> = self.scales.iter().map(|scale| scale.recip()).collect();
        self.block_fp8()
            .set("weight_scale_semantics", "inverse")
            .with("weight_scale_inv", Tensor::floats(F32, &self.grid, &divisors))
    }

    /// With the scales 2^-3 to 2^3, stored as exponents.
    pub fn block_fp8_with_exponents(mut self, dtype: Dtype) -> Model {
        let exponent = |at: usize| at as i32 % 7 - 3;
        self.scales.iter_mut().enumerate().for_each(|(at, scale)| *scale = 2f32.powi(exponent(at)));
        let stored = (0..self.scales.len()).map(|at| i64::from(exponent(at) + 127));
        self.block_fp8()
            .set("scale_fmt", "ue8m0")
            .with("weight_scale_inv", Tensor::integers(dtype, &self.grid, stored))
    }

    pub fn fbgemm(&self) -> Model {
        self.float_quantized().labelled(json!({"quant_method": "fbgemm_fp8"}))
    }

    pub fn modelopt(&self, algorithm: &str) -> Model {
        let blocks = [self.grid[0], 1, self.grid[1], 1];
        self.float_quantized().labelled(json!({"quant_method": "modelopt", "quant_algo": algorithm})).edit(
            "weight_scale",
            |scales| {
                if algorithm == "FP8_PB_WO" {
                    scales.shape = blocks.to_vec();
                }
            },
        )
    }

    pub fn auto_round(&self, packing_format: Option<&str>) -> Model {
        let model = match packing_format {
            Some("auto_round:auto_awq") => self.awq(),
            Some("auto_round" | "auto_round:gptqmodel") => self.gptq("gptq_v2").without("g_idx"),
            _ => self.gptq("gptq").without("g_idx"),
        };
        model.labelled(json!({
            "quant_method": "auto-round", "packing_format": packing_format, "data_type": "int", "bits": self.bits,
            "group_size": self.group_size(), "sym": self.symmetric,
        }))
    }

    /// With a stored scale of 4 and a bias.
    pub fn bitnet(&self, linear_class: Option<&str>) -> Model {
        let [n, k] = self.shape;
        let scale = if linear_class == Some("autobitlinear") { 4.0 } else { 0.25 };
        let byte = |row, column| (0..4).map(|i| (self.code(i * n / 4 + row, column) % 3) << (2 * i)).sum();
        let settings = json!({"quant_method": "bitnet", "linear_class": linear_class});
        let mut model =
            Model::new(settings, self.shape, |row, column| (self.code(row, column) % 3 - 1) as f64 * scale)
                .with("weight", Tensor::integers(U8, &[n / 4, k], table([n / 4, k], byte)))
                .with("weight_scale", Tensor::floats(BF16, &[1], &[4.0]))
                .with_bias();
        if linear_class == Some("autobitlinear") {
            model.expected_bias.iter_mut().flatten().for_each(|bias| *bias *= 4.0);
        }
        model
    }

    pub fn plain(&self, dtype: Dtype) -> Model {
        let value = |row, column| (self.code(row, column) - self.middle()) as f32 / 16.0;
        Model::new(Value::Null, self.shape, |row, column| value(row, column).into())
            .with("weight", Tensor::floats(dtype, &self.shape, &table(self.shape, value)))
    }
}

pub fn int4(shape: [usize; 2], group_size: usize) -> Sample {
    Sample::new(shape, 4, [1, group_size])
}

pub fn bytes(shape: [usize; 2], block: [usize; 2]) -> Sample {
    Sample::new(shape, 8, block)
}

pub fn static_input(model: Model, scale: f32) -> Model {
    model
        .set(INPUT, json!({"type": "float", "num_bits": 8, "dynamic": false, "strategy": "tensor"}))
        .with("input_scale", Tensor::floats(F32, &[1], &[scale]))
}

/// Every variant, with N rows, each with its name and the format that it must load as.
pub fn every_variant(n: usize) -> Vec<(&'static str, &'static str, Model)> {
    let shape = [n, 296];
    let (four, eight) = (int4(shape, 128), bytes(shape, [1, 32]));
    let by_channel = bytes(shape, [1, WHOLE]);
    vec![
        ("gptq v1", "int4", four.gptq("gptq").with_bias()),
        ("gptq v2", "int4", four.clone().scales_in(BF16).gptq("gptq_v2")),
        ("gptq v1, 8 bits", "int8", eight.clone().scales_in(F32).gptq("gptq")),
        ("gptq v2, 8 bits, act-order", "int8", eight.clone().act_order().gptq("gptq_v2")),
        ("gptq, act-order", "int4", four.clone().act_order().gptq("gptq").with_bias()),
        ("gptq, per channel", "int4", int4(shape, WHOLE).gptq("gptq")),
        ("gptq, no g_idx", "int4", int4(shape, 64).gptq("gptq").without("g_idx")),
        ("gptq, groups of 16", "int4", int4(shape, 16).gptq("gptq")),
        ("gptq, a part word", "int4", int4([n, 291], 256).gptq("gptq_v2")),
        ("awq", "int4", four.awq().with_bias()),
        ("awq, per channel", "int4", int4([n, 291], WHOLE).awq()),
        ("auto-round", "int8", eight.auto_round(Some("auto_round"))),
        ("packed, symmetric", "int4", four.clone().symmetric().pack_quantized().with_bias()),
        ("packed, zero points", "int4", int4([n + 3, 291], 32).pack_quantized()),
        ("packed, 8 bits", "int8", bytes([n + 1, 291], [1, WHOLE]).pack_quantized()),
        ("packed, old zero points", "int4", four.with_unpacked_zero_points()),
        ("packed, old 8-bit zero points", "int8", eight.with_unpacked_zero_points()),
        ("packed, act-order", "int4", four.clone().act_order().pack_quantized()),
        ("packed, per tensor", "int8", bytes(shape, [WHOLE; 2]).with_unpacked_zero_points()),
        ("packed, blocks", "int4", Sample::new(shape, 4, [16, 64]).symmetric().pack_quantized()),
        ("float, per tensor", "fp8", bytes(shape, [WHOLE; 2]).float_quantized().with_bias()),
        ("float, static", "fp8", static_input(by_channel.float_quantized(), 0.5)),
        ("float, groups", "fp8", bytes(shape, [1, 128]).float_quantized()),
        ("float, blocks", "fp8", bytes(shape, [16, 128]).float_quantized()),
        ("float, empty sparsity", "fp8", by_channel.float_quantized().set("sparsity_config", json!({}))),
        ("float, dense", "fp8", by_channel.float_quantized().set("sparsity_config/format", "dense")),
        ("sparse", "sparse-fp8", bytes([n, 292], [1, WHOLE]).sparse().with_bias()),
        ("sparse, per tensor, static", "sparse-fp8", static_input(bytes(shape, [WHOLE; 2]).sparse(), 2.0)),
        ("sparse, stored densely", "sparse-fp8", by_channel.sparse_stored_densely()),
        ("sparse, blocks", "fp8", bytes(shape, [16, 128]).sparse()),
        (
            "fp8, partial blocks",
            "fp8",
            bytes([n + 128, 296], [128, 128]).scales_in(F32).block_fp8().with_bias(),
        ),
        ("fp8, other blocks", "fp8", bytes(shape, [16, 256]).block_fp8().set("fmt", "e4m3")),
        ("fp8, dividing", "fp8", bytes(shape, [16, 128]).block_fp8_that_divides()),
        ("fp8, per tensor", "fp8", bytes(shape, [WHOLE; 2]).block_fp8()),
        ("fp8, per channel", "fp8", by_channel.block_fp8()),
        ("modelopt, blocks", "fp8", bytes(shape, [128, 128]).modelopt("FP8_PB_WO")),
        ("bitnet, default", "ternary", four.bitnet(None)),
        ("bitnet, bitlinear", "ternary", int4([n, 291], 1).bitnet(Some("bitlinear"))),
        ("bitnet, autobitlinear", "ternary", four.bitnet(Some("autobitlinear"))),
        ("f16", "plain", four.plain(F16).with_bias()),
        ("bf16", "plain", four.plain(BF16)),
        ("f32", "plain", four.plain(F32)),
    ]
}
