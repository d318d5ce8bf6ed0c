//! Tables of named numbers, which `cargo xtask fit` fits to timings.

/// A cost model's numbers. All are above zero.
pub trait Coefficients: Copy {
    /// Each one's name, and the number to read or change.
    fn named(&mut self) -> Vec<(&'static str, &mut f64)>;
}

/// Defines a struct of coefficients.
macro_rules! coefficients {
    ($(#[$doc:meta])* $table:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $table {
            $($(#[$field_doc])* pub $field: f64,)*
        }

        impl $crate::backend::coefficients::Coefficients for $table {
            fn named(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($field), &mut self.$field),)*]
            }
        }
    };
}
pub(super) use coefficients;

/// A maximum that also feels the runners-up, since limits never overlap perfectly. A higher power feels them less.
pub(super) fn soft_max(power: f64, limits: &[f64]) -> f64 {
    limits.iter().map(|limit| limit.powf(power)).sum::<f64>().powf(power.recip())
}

/// `cost` if it applies, and otherwise nothing.
pub(super) fn when(applies: bool, cost: f64) -> f64 {
    if applies { cost } else { 0.0 }
}
