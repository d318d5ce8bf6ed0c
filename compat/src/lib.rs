//! Every documented Rust item of the released lowbit, with its type. This crate compiles only while each is kept.

// Nothing here runs, and each type is spelled as the release had it.
#![allow(dead_code, clippy::type_complexity)]

/// Each type has these traits, and can cross threads.
macro_rules! implement {
    ([$($type:ty),*]: $($bounds:tt)*) => {
        const _: () = {
            const fn has<T: Send + Sync + $($bounds)*>() {}
            $(has::<$type>();)*
        };
    };
}

/// A struct has these public fields, and perhaps more.
macro_rules! fields {
    ($name:ident { $($field:ident: $type:ty),* }) => {
        $(const _: fn($name) -> $type = |value| value.$field;)*
    };
}

mod checkpoint;
mod layers;
mod operations;
mod weights;
