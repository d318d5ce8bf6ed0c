//! The ways to run a validated call. Each is a [`Backend`], with its own choices, plans and costs.
//!
//! The layers above see only a `Processor`, and the `Engine` that it builds from their weights.

mod balance;
pub mod bitnet;
mod call;
mod choice;
mod coefficients;
mod cpu;
pub mod decode;
mod engine;
pub mod hopper;
mod interface;
mod lookup;
mod machine;
pub mod mma;
mod moe;
mod moe_call;
mod norm;
mod operand;
mod packed_layer;
mod planner;
mod planners;
mod processor;
mod prologue;
pub mod read_limit;
mod scaling;
mod task;
mod weights;
mod winners;
mod with_decode;

pub use call::WORKSPACE_ALIGNMENT;
pub(crate) use call::{Call, LookupCall, Options, QuantizeCall, RoutingAt};
pub use choice::Choice;
pub use coefficients::Coefficients;
pub(crate) use engine::Engine;
pub use interface::{Backend, Tiled};
pub use machine::{MOST_CLUSTER_BLOCKS, Machine};
pub use moe_call::{ChoicesAt, Division, ExpertPath, ExpertWay};
pub(crate) use moe_call::{MoeCall, MoeEngine, MoeOptions};
pub(crate) use operand::Region;
pub use operand::{Operand, ScalesAt};
pub(crate) use processor::{Processor, quantize};
pub(crate) use scaling::XScaling;
pub use task::{Request, Shape, Task};
pub use winners::fingerprint;
pub(crate) use winners::{Entry, FOLDER_VARIABLE, TuningFile};
