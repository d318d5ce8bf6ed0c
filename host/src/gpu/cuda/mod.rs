//! A real card.

mod abi;
mod card;
mod context;
mod discover;
mod driver;
mod forward;
mod in_flight;
mod modules;
mod spares;

pub use card::CudaCard;
