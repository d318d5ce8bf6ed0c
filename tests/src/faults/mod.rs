//! Faults that other libraries have had, for every operation that each can touch.
//!
//! Those of 2:4 groups are in `sparse`, and those of empty experts in `experts`.

mod misuse;
mod ordering;
mod shapes;
mod streams;
mod values;
