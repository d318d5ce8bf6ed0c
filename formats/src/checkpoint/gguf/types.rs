//! The types of a GGUF tensor.

use safetensors::Dtype;

use super::blocks::{self, Block};

#[derive(Debug)]
pub(super) struct Type {
    id: u32,
    pub name: &'static str,
    pub block_weights: usize,
    pub block_bytes: usize,
    pub coding: Coding,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Coding {
    Plain(Dtype),
    Blocks(Integers),
    /// With this many bits.
    KQuant(u32),
    Mxfp4,
}

/// The integer weights that hold a type exactly: each weight is `q * scale + addend`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Integers {
    pub bits: u32,
    /// The code of a q of 0.
    pub zero_point: u8,
    pub group_size: usize,
    pub has_addends: bool,
    pub unpack: fn(&[u8], &mut Block),
}

const fn plain(id: u32, name: &'static str, dtype: Dtype, bytes: usize) -> Type {
    Type { id, name, block_weights: 1, block_bytes: bytes, coding: Coding::Plain(dtype) }
}

const fn quantised(
    id: u32,
    name: &'static str,
    [block_weights, block_bytes]: [usize; 2],
    integers: Integers,
) -> Type {
    Type { id, name, block_weights, block_bytes, coding: Coding::Blocks(integers) }
}

/// q is signed.
const fn int(bits: u32, group_size: usize, unpack: fn(&[u8], &mut Block)) -> Integers {
    Integers { bits, zero_point: 1 << (bits - 1), group_size, has_addends: false, unpack }
}

impl Integers {
    const fn with_addends(self) -> Self {
        Self { has_addends: true, ..self }
    }

    /// For a q that needs all the codes, from 0 up.
    const fn unsigned(self) -> Self {
        Self { zero_point: 0, ..self }
    }
}

#[rustfmt::skip]
static TYPES: [Type; 17] = [
    plain(0, "F32", Dtype::F32, 4),
    plain(1, "F16", Dtype::F16, 2),
    plain(30, "BF16", Dtype::BF16, 2),
    quantised(2, "Q4_0", [32, 18], int(4, 32, blocks::q4_0)),
    quantised(3, "Q4_1", [32, 20], int(4, 32, blocks::q4_1).unsigned().with_addends()),
    quantised(6, "Q5_0", [32, 22], int(8, 32, blocks::q5_0)),
    quantised(7, "Q5_1", [32, 24], int(8, 32, blocks::q5_1).with_addends()),
    quantised(8, "Q8_0", [32, 34], int(8, 32, blocks::q8_0)),
    quantised(10, "Q2_K", [256, 84], int(4, 16, blocks::q2_k).with_addends()),
    quantised(11, "Q3_K", [256, 110], int(8, 256, blocks::q3_k)),
    Type { id: 12, name: "Q4_K", block_weights: 256, block_bytes: 144, coding: Coding::KQuant(4) },
    Type { id: 13, name: "Q5_K", block_weights: 256, block_bytes: 176, coding: Coding::KQuant(5) },
    Type { id: 14, name: "Q6_K", block_weights: 256, block_bytes: 210, coding: Coding::KQuant(6) },
    quantised(20, "IQ4_NL", [32, 18], int(8, 32, blocks::iq4_nl)),
    quantised(23, "IQ4_XS", [256, 136], int(8, 32, blocks::iq4_xs)),
    quantised(35, "TQ2_0", [256, 66], int(4, 256, blocks::tq2_0)),
    Type { id: 39, name: "MXFP4", block_weights: 32, block_bytes: 17, coding: Coding::Mxfp4 },
];

/// Types that exist, and that lowbit does not read.
#[rustfmt::skip]
const OTHERS: [(u32, &str); 18] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"),
    (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"),
];

pub(super) fn with_id(id: u32) -> Option<&'static Type> {
    TYPES.iter().find(|kind| kind.id == id)
}

pub(super) fn named(name: &str) -> crate::Result<&'static Type> {
    TYPES.iter().find(|kind| kind.name == name).ok_or_else(|| {
        crate::Error::Invalid(format!("the GGUF type {name} is unsupported; lowbit reads {}", all_names()))
    })
}

/// Why a tensor of this type cannot be read.
pub(super) fn refusal(id: u32) -> String {
    let shown = match OTHERS.iter().find(|(other, _)| *other == id) {
        Some((_, name)) => format!("{name} ({id}), which is unsupported"),
        None => format!("{id}, which is unknown"),
    };
    format!("its GGUF type is {shown}; lowbit reads {}", all_names())
}

fn all_names() -> String {
    Vec::from_iter(TYPES.iter().map(|kind| kind.name)).join(", ")
}
