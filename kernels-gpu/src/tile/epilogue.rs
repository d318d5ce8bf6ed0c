//! Turns a thread's sums into outputs.
//!
//! Each option is one branch around a pass over all the values: with two warps on a scheduler, a loop over
//! chunks spends more time in branches than in arithmetic.

use super::fragment::{each_cell, Cell, Seat};
use super::number::{unpack, Bf16, Half, Sum, F16};
use super::{rejoin, unroll, zeros};
use crate::arch;
use crate::fp8::convert;
use crate::layout::{Channel, Format, Outputs, GATE_RUN, TILE_ROWS};
use crate::moe::gating::join;
use crate::params::{Activation, Gating, Number, Output, Problem, CHUNK_TOKENS};
use crate::target::Target;

/// A thread's outputs in y's type, for each eight tokens and each of its rows: two tokens side by side.
/// A gated layer has only the first row.
pub type Pairs = [[u32; 2]; 32];

/// In a gated layer, the one of a thread's two rows that is the gate.
pub const GATE: usize = 1;

/// Which rows of y a tile is.
#[derive(Clone, Copy)]
pub struct Place {
    /// The first.
    pub token: u32,
    /// How many exist from there, at least one.
    pub tokens: u32,
}

/// Where the tokens' scales came from. In all but the narrowest kernels it is a constant.
#[derive(Clone, Copy)]
enum TokenScales {
    None,
    /// The output's, if it has any. With no pitch, the first serves all the tokens.
    Loaded,
    Found,
}

/// The epilogue of `R` sums.
pub struct Epilogue<'a, const R: usize> {
    pub output: &'a Output,
    pub row_tile: u32,
    pub place: Place,
    /// What the format says: the types that y may have, and whether token scales divide the sums.
    outputs: Outputs,
    scales_divide: bool,
    /// The bits of each row's `Channel`.
    rows: [[u32; 2]; 2],
    /// What x's zero point adds to each row's sums, in a format that may have one.
    offsets: Option<[u32; 2]>,
    /// A bit for each chunk whose sums are whole.
    chunks: u32,
    /// For each chunk, the scale of the token whose number there is this lane's.
    token_scales: [f32; 8],
    source: TokenScales,
    /// The elements of c, if they were read ahead. A tile of up to 16 tokens has eight.
    early_c: Option<[u32; 8]>,
    /// Whose instructions it may use, in a format whose y may be e4m3.
    pub target: Target,
    /// In a kernel that takes a block's experts. With a limit, it joins up and gate, and the output has no activation.
    pub gating: Option<&'a Gating>,
}

impl<'a, const R: usize> Epilogue<'a, R> {
    /// Reads only what never changes.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn new(
        problem: &'a Problem,
        format: Format,
        expert: u32,
        row_tile: u32,
        place: Place,
        seat: Seat,
    ) -> Self {
        let packed = &problem.packed;
        let row = (expert * packed.row_tiles + row_tile) as u64 * TILE_ROWS as u64 + seat.row() as u64;
        let size = core::mem::size_of::<Channel>() as u64;
        let first = packed.channels + row * size;
        let rows = [arch::load_global_u32x2(first), arch::load_global_u32x2(first + 8 * size)];
        let mut epilogue = Self::of_rows(problem, format, row_tile, place, rows);
        if format.may_offset_sums() {
            let record =
                packed.records + (expert * packed.row_tiles + row_tile) as u64 * packed.record.bytes as u64;
            let has_record = packed.groups != 0;
            let own = record + 8 * seat.row_pair() as u64;
            epilogue.offsets = Some(if has_record { arch::load_global_u32x2(own) } else { zeros() });
        }
        epilogue
    }

    /// The same, from the bits of the `Channel` of each of the thread's rows.
    #[inline(always)]
    pub fn of_rows(
        problem: &'a Problem,
        format: Format,
        row_tile: u32,
        place: Place,
        rows: [[u32; 2]; 2],
    ) -> Self {
        let mut token_scales: [f32; 8] = zeros();
        token_scales[0] = 1.0;
        Epilogue {
            output: &problem.output,
            row_tile,
            place,
            outputs: format.y,
            scales_divide: matches!(format.x.quantizer(), Some(quantizer) if quantizer.scales_divide()),
            rows,
            offsets: None,
            chunks: u32::MAX,
            token_scales,
            source: TokenScales::None,
            early_c: None,
            target: Target::SM_90A,
            gating: None,
        }
    }

    /// Starts to read any c, in a tile of up to 16 tokens. Unless it `is_wanted`, the epilogue must not be finished.
    #[inline(always)]
    pub unsafe fn load_c(&mut self, is_wanted: bool, seat: Seat) {
        let mut elements: [u32; 8] = zeros();
        if is_wanted && self.output.c.address != 0 {
            each_cell!(for cell in R => { elements[cell.index()] = self.c_element(cell, seat) });
        }
        self.early_c = Some(elements);
    }

    /// Reads the token scales, if there are any. The previous kernel may have written them.
    #[inline(always)]
    pub unsafe fn load_token_scales(&mut self, lane: u32) {
        self.gather_token_scales(lane, |token| token);
    }

    /// The same, where `x_row` gives the row of x for a row of y.
    #[inline(always)]
    pub unsafe fn gather_token_scales(&mut self, lane: u32, x_row: impl Fn(u32) -> u32) {
        self.source = TokenScales::Loaded;
        if self.output.token_scales.address != 0 {
            unroll!(for chunk in R / 16 => {
                let token = self.place.token + (chunk as u32 * CHUNK_TOKENS + lane).min(self.place.tokens - 1);
                self.token_scales[chunk] = f32::from_bits(arch::load_global_u32(self.output.token_scales.at(x_row(token), 0)));
            });
        }
    }

    /// Gives a tile of one chunk the scale of the token whose number is this lane's.
    #[inline(always)]
    pub fn set_token_scale(&mut self, scale: f32) {
        self.token_scales[0] = scale;
        self.source = TokenScales::Found;
    }

    #[inline(always)]
    pub fn writes_e4m3(&self) -> bool {
        self.outputs.include_e4m3() && self.output.y.number == Number::E4m3
    }

    /// Whether [`Self::finish`] stores the outputs itself, since they would not fit [`Pairs`].
    #[inline(always)]
    pub fn writes_f32(&self) -> bool {
        self.outputs.include_f32() && self.output.y_is_f32 != 0
    }

    /// Takes a bit for each chunk whose sums are whole, and gives those that [`Self::finish`] will leave to be stored.
    #[inline(always)]
    pub fn own(&mut self, chunks: u32) -> u32 {
        self.chunks = chunks;
        if self.writes_f32() {
            0
        } else {
            chunks
        }
    }

    /// The column of y for the thread's first row.
    #[inline(always)]
    pub fn channel(&self, seat: Seat) -> u32 {
        ((self.row_tile * TILE_ROWS + seat.warp * 2 * GATE_RUN) >> self.output.gated) + seat.lane / 4
    }

    #[inline(always)]
    pub unsafe fn finish<S: Sum>(&self, sums: &[S; R], seat: Seat) -> Pairs {
        self.finish_values::<false>(self.values(sums), seat)
    }

    /// The same, with a short way for outputs that are only rounded. With many sums, each jump over another option's pass misses
    /// the instruction cache.
    #[inline(always)]
    pub unsafe fn finish_many<S: Sum>(&self, sums: &[S; R], seat: Seat) -> Pairs {
        self.finish_values::<true>(self.values(sums), seat)
    }

    #[inline(always)]
    fn values<S: Sum>(&self, sums: &[S; R]) -> [f32; R] {
        let mut values: [f32; R] = zeros();
        each_cell!(for cell in R => {
            let sum = sums[cell.index()];
            values[cell.index()] = self.offsets.map_or(sum, |offsets| sum.plus_word(offsets[cell.row])).to_f32();
        });
        values
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn finish_values<const HAS_SHORT_WAY: bool>(&self, mut values: [f32; R], seat: Seat) -> Pairs {
        let output = self.output;
        let mut alpha = output.alpha;
        let scales_differ = match self.source {
            TokenScales::None => false,
            TokenScales::Loaded => output.token_scales.token_pitch != 0,
            TokenScales::Found => true,
        };
        if scales_differ {
            self.scale_tokens(&mut values, seat);
        } else {
            alpha *= self.token_factor(0);
        }
        let factors = Factors::of::<R>(output);
        let linear = factors.linear;
        each_cell!(for cell in R => {
            let [scale, bias] = self.rows[cell.row];
            let factor = linear[cell.row];
            let value = &mut values[cell.index()];
            *value = arch::fma(*value, f32::from_bits(scale) * alpha * factor, f32::from_bits(bias) * factor);
        });
        // SAFETY: zero bits are a value of an array of `u32`.
        let mut pairs: Pairs = core::mem::zeroed();
        if HAS_SHORT_WAY && self.is_only_rounded() {
            if output.y.number == Number::Bf16 {
                round::<R, 2>(&values, &mut pairs, Bf16::pack);
            } else {
                round::<R, 2>(&values, &mut pairs, F16::pack);
            }
            return pairs;
        }
        if output.c.address != 0 {
            self.add_c(&mut values, output.beta * linear[0], seat);
        }
        factors.activate_gates(output, &mut values);
        if output.gated != 0 {
            match self.gating {
                Some(gating) if gating.limit != 0.0 => join(gating, &mut values),
                _ => {
                    each_cell!(for up in R, row 0 => { values[up.index()] *= values[Cell { row: GATE, ..up }.index()] })
                }
            }
            self.pack::<1>(&values, &mut pairs, seat);
        } else {
            if output.activation != Activation::Identity {
                activate::<R, 0>(output.activation, factors.curved, &mut values);
            }
            self.pack::<2>(&values, &mut pairs, seat);
        }
        pairs
    }

    #[inline(always)]
    fn is_only_rounded(&self) -> bool {
        let output = self.output;
        (output.c.address == 0)
            & (output.gated == 0)
            & (output.activation == Activation::Identity)
            & !self.writes_e4m3()
            & !self.writes_f32()
    }

    #[inline(always)]
    fn token_factor(&self, chunk: usize) -> f32 {
        let scale = self.token_scales[chunk];
        if self.scales_divide {
            arch::reciprocal_approx(scale)
        } else {
            scale
        }
    }

    #[inline(always)]
    unsafe fn scale_tokens(&self, values: &mut [f32; R], seat: Seat) {
        unroll!(for eight in R / 4 => {
            let factor = self.token_factor(eight / 4).to_bits();
            unroll!(for token in 2 => {
                let factor = f32::from_bits(arch::shuffle(factor, (eight % 4 * 8 + token) as u32 + seat.token()));
                unroll!(for row in 2 => { values[Cell { eight, row, token }.index()] *= factor });
            });
        });
    }

    /// A cell past an edge reads the edge's element, so that no load waits behind a branch.
    #[inline(always)]
    unsafe fn c_element(&self, cell: Cell, seat: Seat) -> u32 {
        let c = &self.output.c;
        let corner = c.at(self.place.token, (self.channel(seat) + 8 * cell.row as u32).min(c.columns - 1));
        let token = (cell.token_offset() + seat.token()).min(self.place.tokens - 1);
        arch::load_global_u16(corner + token as u64 * c.pitch)
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_c(&self, values: &mut [f32; R], beta: f32, seat: Seat) {
        let c = &self.output.c;
        let channel = self.channel(seat);
        let corner = c.at(self.place.token, channel.min(c.columns - 1));
        // A branch for each chunk also keeps the compilers from holding every address and element at once.
        unroll!(for chunk in R / 16 => {
            if chunk as u32 * CHUNK_TOKENS >= arch::pin(self.place.tokens) {
                return;
            }
            let mut elements: [u32; 16] = zeros();
            let cell_of = |i: usize| Cell::of(16 * chunk + i);
            unroll!(for i in 16 => {
                let cell = cell_of(i);
                let token = (cell.token_offset() + seat.token()).min(self.place.tokens - 1);
                match &self.early_c {
                    Some(early) => elements[i] = early[i % 8],
                    // A token's two rows share the registers of one address.
                    None if cell.index() < R && (cell.row == 0 || channel + 8 < c.columns) => {
                        elements[i] = arch::load_global_u16(corner + token as u64 * c.pitch + 16 * cell.row as u64);
                    }
                    None => {}
                }
            });
            unroll!(for i in 16 => {
                if let Some(value) = values.get_mut(cell_of(i).index()) {
                    *value = arch::fma(unpack(c.number, elements[i])[0], beta, *value);
                }
            });
        });
    }

    /// Rounds the thread's first `ROWS` rows to y's type.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn pack<const ROWS: usize>(&self, values: &[f32; R], pairs: &mut Pairs, seat: Seat) {
        if self.writes_f32() {
            self.store_f32::<ROWS>(values, seat);
        } else if self.output.y.number == Number::Bf16 {
            round::<R, ROWS>(values, pairs, Bf16::pack);
        } else if self.writes_e4m3() {
            round::<R, ROWS>(
                values,
                pairs,
                #[inline(always)]
                |low, high| convert::pack(self.target, low, high),
            );
        } else {
            round::<R, ROWS>(values, pairs, F16::pack);
        }
    }

    /// Eight lanes hold a token's neighbouring channels, so each store fills whole sectors of an aligned y.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn store_f32<const ROWS: usize>(&self, values: &[f32; R], seat: Seat) {
        let (y, channel) = (&self.output.y, self.channel(seat));
        let mut address = y.at(self.place.token + seat.token(), 0) + 4 * channel as u64;
        let tokens = self.place.tokens as i32 - seat.token() as i32;
        unroll!(for eight in R / 4 => {
            unroll!(for token in 2 => {
                let is_ours = (((8 * eight + token) as i32) < tokens) & (self.chunks >> (eight / 4) & 1 != 0);
                unroll!(for row in ROWS => {
                    if is_ours & (channel + 8 * (row as u32) < y.columns) {
                        arch::store_global_u32(address + 32 * row as u64, values[Cell { eight, row, token }.index()].to_bits());
                    }
                });
                address += if token == 0 { y.pitch } else { 7 * y.pitch };
            });
        });
        rejoin();
    }
}

/// Packs each two neighbouring tokens of the thread's first `ROWS` rows.
#[inline(always)]
fn round<const R: usize, const ROWS: usize>(
    values: &[f32; R],
    pairs: &mut Pairs,
    pack: impl Fn(f32, f32) -> u32,
) {
    unroll!(for eight in R / 4 => {
        unroll!(for row in ROWS => {
            let first = Cell { eight, row, token: 0 }.index();
            pairs[eight][row] = pack(values[first], values[first + 1]);
        });
    });
}

/// Where `out_scale` goes: among the factors of the first row if no function comes between, and else the function's.
#[derive(Clone, Copy)]
pub struct Factors {
    /// Of each of the thread's two rows, before the activation.
    pub linear: [f32; 2],
    /// Of the activation.
    pub curved: f32,
    /// SwiGLU's gate is `h + h tanh(h)`, where h is half of it. The halving joins the factors too.
    is_swiglu: bool,
}

impl Factors {
    #[inline(always)]
    pub fn of<const R: usize>(output: &Output) -> Self {
        // Left free, they are worked out before the first tile, and take registers from the inner loop. A few sums leave enough.
        let out_scale =
            if R < 16 { output.out_scale } else { f32::from_bits(arch::pin(output.out_scale.to_bits())) };
        let (mut linear, curved) = match (output.gated != 0, output.activation != Activation::Identity) {
            (true, _) => ([out_scale, 1.0], 1.0),
            (false, true) => ([1.0, 1.0], out_scale),
            (false, false) => ([out_scale; 2], 1.0),
        };
        let is_swiglu = output.gated != 0 && output.activation == Activation::Silu;
        if is_swiglu {
            linear[1] = 0.5;
        }
        Factors { linear, curved, is_swiglu }
    }

    /// Applies any activation to the second row, which in a gated layer is the gate.
    #[inline(always)]
    pub fn activate_gates<const R: usize>(self, output: &Output, values: &mut [f32; R]) {
        if self.is_swiglu {
            each_cell!(for gate in R, row GATE => {
                let half = values[gate.index()];
                values[gate.index()] = arch::fma(half, arch::tanh_approx(half), half);
            });
        } else if output.activation != Activation::Identity {
            activate::<R, GATE>(output.activation, self.curved, values);
        }
    }
}

/// Applies the activation, times `factor`, to one of the thread's two rows. NaN stays NaN.
#[inline(always)]
pub fn activate<const R: usize, const ROW: usize>(
    activation: Activation,
    factor: f32,
    values: &mut [f32; R],
) {
    const GELU_SLOPE: f32 = 0.797_884_6;
    if activation == Activation::Silu || activation == Activation::Gelu {
        // Both are `v (1 + tanh(linear v + cubic v^3)) / 2`.
        let (linear, cubic) =
            if activation == Activation::Silu { (0.5, 0.0) } else { (GELU_SLOPE, GELU_SLOPE * 0.044715) };
        each_cell!(for cell in R, row ROW => {
            let v = values[cell.index()];
            let half = v * (0.5 * factor);
            values[cell.index()] = arch::fma(half, arch::tanh_approx(v * arch::fma(cubic * v, v, linear)), half);
        });
    } else {
        let squared = activation == Activation::ReluSquared;
        each_cell!(for cell in R, row ROW => {
            let v = values[cell.index()];
            let positive = if v < 0.0 { 0.0 } else { v };
            values[cell.index()] = positive * factor * if squared { positive } else { 1.0 };
        });
    }
}
