//! Each of lowbit's back ends against the references, in one test binary that reads no files.
//!
//! A test is a `fn(&Rig)`, and is named for each device that runs it, as in `contract::emulator::int4`.
//! `docs/testing.md` says how to run them.
#![cfg(test)]

#[macro_use]
mod support;

mod a8;
mod balance;
mod block_output;
mod contract;
mod decode;
mod experts;
mod faults;
mod fp4;
mod fp8_a16;
mod fp8_prompts;
mod invariant;
mod k_quants;
mod lookup;
mod moe;
mod neighbours;
mod norm;
mod plain;
mod quantizers;
mod sparse;
mod swapped;
mod ternary;
mod tile_after_tile;
mod tuning;
mod under_load;
mod variants;
