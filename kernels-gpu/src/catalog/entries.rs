//! Turns the catalogue's lines into entry points and tables, and checks each line against its kernel.

/// Defines an entry point. Without launch bounds, ptxas ignores `setmaxnreg`.
macro_rules! entry {
    ($family:literal, $name:ident($params:ident: $type:ty) [$($bound:tt)*] = $body:expr) => {
        #[cfg(all(target_os = "cuda", feature = "nvptx", feature = $family))]
        crate::arch::nvptx::entry!($name($params: $type) [$($bound)*] = $body);

        #[cfg(all(target_os = "cuda", not(feature = "nvptx"), feature = $family))]
        #[cuda_std::kernel]
        $(#[nvvm_internal $bound])*
        #[nvvm_internal(grid_constant)]
        pub unsafe fn $name(params: $type) {
            let $params = &params;
            $body
        }

        #[cfg(all(not(target_os = "cuda"), feature = "emulator"))]
        unsafe fn $name(params: *const u8) {
            let $params = &*params.cast::<$type>();
            $body
        }
    };
}

/// Defines a product's entry point. An attribute takes only a literal, so the block's threads are spelled out
/// here, and checked against the budget.
macro_rules! product {
    (Hopper 64 $family:literal $name:ident $format:ident $x:ident SingleSwapped $inner:ty) => {
        product!(@swapped 576 64 $family $name SingleSwapped $inner);
    };
    (Hopper 128 $family:literal $name:ident $format:ident $x:ident SingleSwapped $inner:ty) => {
        product!(@swapped 640 128 $family $name SingleSwapped $inner);
    };
    (Hopper 256 $family:literal $name:ident $format:ident $x:ident Swapped $inner:ty) => {
        product!(@swapped 384 256 $family $name Swapped $inner);
    };
    (Hopper $tokens:tt $family:literal $name:ident $format:ident $x:ident Swapped $inner:ty) => {
        product!(@swapped 512 $tokens $family $name Swapped $inner);
    };
    (Hopper $tokens:tt $family:literal $name:ident $format:ident $x:ident ThreeHalvesSwapped $inner:ty) => {
        product!(@swapped 512 $tokens $family $name ThreeHalvesSwapped $inner);
    };
    (Hopper 128 $family:literal $name:ident $format:ident $x:ident FiveHalvesSwapped $inner:ty) => {
        product!(@swapped 384 128 $family $name FiveHalvesSwapped $inner);
    };
    (Hopper 128 $family:literal $name:ident $format:ident $x:ident TripleSwapped $inner:ty) => {
        product!(@swapped 384 128 $family $name TripleSwapped $inner);
    };
    (Hopper 128 $family:literal $name:ident $format:ident $x:ident DoubleSwapped $inner:ty) => {
        product!(@swapped 384 128 $family $name DoubleSwapped $inner);
    };
    (@swapped $threads:tt $tokens:tt $family:literal $name:ident $method:ident $inner:ty) => {
        #[cfg(any(target_os = "cuda", feature = "emulator"))]
        const _: () = {
            let budget = crate::params::Budget::of(Method::$method, $tokens);
            assert!(budget.threads(budget.warpgroups) == $threads && budget.is_balanced());
            assert!(Method::swapped_warpgroups($tokens) * <$inner>::TOKENS == $tokens);
            assert!(matches!(<$inner>::METHOD, Method::$method));
        };
        entry!($family, $name(params: crate::params::HopperParams) [(maxntid($threads)) (minctasm(1))] = {
            const BUDGET: crate::params::Budget = crate::params::Budget::of(Method::$method, $tokens);
            <$inner>::gemm::<$tokens, { BUDGET.loader_registers }, { BUDGET.multiplier_registers }>(params)
        });
    };
    (Hopper 8 $($line:tt)*) => { product!(@hopper 576 8 $($line)*); };
    (Hopper 16 $($line:tt)*) => { product!(@hopper 576 16 $($line)*); };
    (Hopper 32 $($line:tt)*) => { product!(@hopper 576 32 $($line)*); };
    (Hopper 48 $($line:tt)*) => { product!(@hopper 640 48 $($line)*); };
    (Hopper 64 $($line:tt)*) => { product!(@hopper 640 64 $($line)*); };
    (Hopper 72 $($line:tt)*) => { product!(@hopper 512 72 $($line)*); };
    (Hopper 80 $($line:tt)*) => { product!(@hopper 512 80 $($line)*); };
    (Hopper 88 $($line:tt)*) => { product!(@hopper 512 88 $($line)*); };
    (Hopper 96 $($line:tt)*) => { product!(@hopper 512 96 $($line)*); };
    (Hopper 104 $($line:tt)*) => { product!(@hopper 512 104 $($line)*); };
    (Hopper 112 $($line:tt)*) => { product!(@hopper 512 112 $($line)*); };
    (Hopper 120 $($line:tt)*) => { product!(@hopper 512 120 $($line)*); };
    (Hopper 128 $($line:tt)*) => { product!(@hopper 512 128 $($line)*); };
    (Hopper $tokens:tt $family:literal $name:ident $format:ident $x:ident Promoted $inner:ty) => {
        product!(@hopper 384 $tokens $family $name $format $x Promoted $inner);
    };
    (Hopper $tokens:tt $family:literal $name:ident $format:ident $x:ident Summed $inner:ty) => {
        product!(@hopper 384 $tokens $family $name $format $x Summed $inner);
    };
    (Hopper 136 $($line:tt)*) => { product!(@hopper 512 136 $($line)*); };
    (Hopper 144 $($line:tt)*) => { product!(@hopper 512 144 $($line)*); };
    (Hopper 152 $($line:tt)*) => { product!(@hopper 512 152 $($line)*); };
    (Hopper 160 $($line:tt)*) => { product!(@hopper 512 160 $($line)*); };
    (Hopper 168 $($line:tt)*) => { product!(@hopper 512 168 $($line)*); };
    (Hopper 176 $($line:tt)*) => { product!(@hopper 512 176 $($line)*); };
    (Hopper $($line:tt)*) => { product!(@hopper 384 $($line)*); };
    (@hopper $threads:tt $tokens:tt $family:literal $name:ident $format:ident $x:ident $method:ident $inner:ty $(, $run:tt)?) => {
        const _: () = {
            let budget = crate::params::Budget::of(Method::$method, $tokens);
            assert!(budget.threads(budget.warpgroups) == $threads && budget.is_balanced());
        };
        product!(@check $inner as crate::tile::inner_loop::InnerLoop, $format $x $method);
        entry!($family, $name(params: crate::params::HopperParams) [(maxntid($threads)) (minctasm(1))] = {
            const BUDGET: crate::params::Budget = crate::params::Budget::of(Method::$method, $tokens);
            crate::tile::gemm::gemm::<$inner, { $tokens / 2 }, { BUDGET.loader_registers }, { BUDGET.multiplier_registers }>(params)
        });
    };
    (Mma $($line:tt)*) => { product!(@mma Sm80 $($line)*); };
    (Sm89Mma $($line:tt)*) => { product!(@mma Sm89 $($line)*); };
    (@mma $card:ident 16 $($line:tt)*) => { product!(@bounded 2 $card 16 $($line)*); };
    (@mma $card:ident 32 $family:literal $name:ident $format:ident $x:ident Native $expand:ty) => {
        product!(@bounded 2 $card 32 $family $name $format $x Native $expand);
    };
    (@mma $card:ident 32 $family:literal $name:ident $format:ident $x:ident Split $expand:ty) => {
        product!(@bounded 2 $card 32 $family $name $format $x Split $expand);
    };
    (@mma $($line:tt)*) => { product!(@bounded 1 $($line)*); };
    (@bounded $blocks:tt $card:ident $tokens:tt $family:literal $name:ident $format:ident $x:ident $method:ident $expand:ty) => {
        const _: () = assert!(crate::params::MMA_THREADS == 256 && crate::params::mma_resident_blocks(Method::$method, $tokens) == $blocks);
        product!(@check $expand as crate::tile::expand::Expand, $format $x $method);
        entry!($family, $name(params: crate::params::MmaParams) [(maxntid(256)) (minctasm($blocks))] =
            crate::mma::Kernel::<$card, $expand, { $tokens / 2 }>::gemm(params));
    };
    (Sm90Decode $($line:tt)*) => { product!(@decode Sm90a 2 $($line)*); };
    (Sm80Decode $($line:tt)*) => { product!(@decode Sm80 1 $($line)*); };
    (@decode $card:ident $blocks:tt $tokens:tt $family:literal $name:ident $format:ident $x:ident $method:ident $expand:ty, $run:tt) => {
        const _: () = assert!(crate::params::DECODE_THREADS == 384);
        product!(@check $expand as crate::tile::expand::Expand, $format $x $method);
        entry!($family, $name(params: crate::params::DecodeParams) [(maxntid(384)) (minctasm($blocks))] =
            crate::decode::gemm::<$card, $expand, { $tokens / 2 }, $run>(params));
    };
    (@check $type:ty as $trait:path, $format:ident $x:ident $method:ident) => {
        #[cfg(any(target_os = "cuda", feature = "emulator"))]
        const _: () = assert!(
            entries::same_text(<$type as $trait>::FORMAT.name, formats::$format.name)
                && matches!(<$type as $trait>::X, Number::$x)
                && matches!(<$type as $trait>::METHOD, Method::$method),
            "a line of the catalogue does not describe its kernel"
        );
    };
}

/// Defines the entry point of one of the experts' own products. Two blocks of narrow tiles fit an SM.
macro_rules! expert_product {
    ($card:ident 8 $($line:tt)*) => { expert_product!(@entry 2 $card 8 $($line)*); };
    ($card:ident 32 $($line:tt)*) => { expert_product!(@entry 1 $card 32 $($line)*); };
    (@entry $blocks:tt $card:ident $tokens:tt $family:literal $name:ident $format:ident $x:ident $method:ident $inner:ty) => {
        const _: () = assert!(32 * (crate::params::EXPERT_WARPS + crate::params::EXPERT_LOADERS) == 320);
        product!(@check $inner as crate::moe::product::SpanProduct, $format $x $method);
        entry!($family, $name(params: crate::params::ExpertParams) [(maxntid(320)) (minctasm($blocks))] =
            crate::moe::product::product::<$card, $inner, $tokens>(params));
    };
}

/// Defines the entry point of a kernel for whole experts. Two blocks fit an SM.
macro_rules! whole_product {
    ($family:literal $name:ident $format:ident $x:ident $method:ident $inner:ty) => {
        product!(@check $inner as crate::moe::product::SpanProduct, $format $x $method);
        entry!($family, $name(params: crate::params::WholeParams) [(maxntid(320)) (minctasm(2))] =
            crate::moe::product::whole::whole::<$inner>(params));
    };
}

/// Defines the entry point of a queued product.
macro_rules! queued_product {
    ($tokens:tt $family:literal $name:ident $format:ident $x:ident $method:ident $inner:ty) => {
        const _: () = assert!(crate::params::QUEUED_THREADS == 640 && $tokens <= crate::params::MOST_QUEUED_TOKENS);
        product!(@check $inner as crate::moe::queued::RoundProduct, $format $x $method);
        entry!($family, $name(params: crate::params::QueuedParams) [(maxntid(640)) (minctasm(1))] =
            crate::moe::queued::product::<$inner, $tokens>(params));
    };
}

/// Defines the entry point of a kernel that is no product.
macro_rules! other {
    (Sort $family:literal, $name:ident $params:tt [] = $body:expr) => {
        const _: () = assert!(crate::params::MOST_SORT_THREADS == 1024);
        entry!($family, $name $params [(maxntid(1024))] = $body);
    };
    ($job:ident $family:literal, $name:ident $params:tt [$($bound:tt)?] = $body:expr) => {
        entry!($family, $name $params [(maxntid(256)) $($bound)?] = $body);
    };
}

macro_rules! skeleton {
    (Sm90Decode) => {
        Skeleton::Decode(Target::SM_90A)
    };
    (Sm80Decode) => {
        Skeleton::Decode(Target::SM_80)
    };
    (Sm89Mma) => {
        Skeleton::Mma
    };
    ($name:ident) => {
        Skeleton::$name
    };
}

macro_rules! target {
    (Sm89Mma) => {
        Target::SM_89
    };
    ($name:ident) => {
        skeleton!($name).target()
    };
}

macro_rules! catalog {
    (
        products { $($family:literal $skeleton:ident $format:ident $x:ident {
            $($name:ident: $method:ident $tokens:tt $(by $run:tt)? = $type:ty;)*
        })* }
        expert_products { $($expert_family:literal $expert_card:ident $expert_format:ident $expert_x:ident {
            $($expert:ident: $expert_method:ident $expert_tokens:tt by $expert_run:tt = $inner:ty;)*
        })* }
        whole_products { $($whole_family:literal $whole_format:ident $whole_x:ident {
            $($whole:ident: $whole_method:ident by $whole_run:tt = $whole_inner:ty;)*
        })* }
        queued_products { $($queued_family:literal $queued_format:ident $queued_x:ident {
            $($queued:ident: $queued_method:ident $queued_tokens:tt = $queued_inner:ty;)*
        })* }
        others { $(
            $other_family:literal $card:ident $other:ident $([$bound:tt])?: $job:ident $(($detail:expr))? =
                $($path:ident)::+ $(::<$generic:ty>)?($params:ty $(, $argument:expr)?);
        )* }
    ) => {
        $($(product!($skeleton $tokens $family $name $format $x $method $type $(, $run)?);)*)*
        $($(expert_product!(
            $expert_card $expert_tokens $expert_family $expert $expert_format $expert_x $expert_method $inner
        );)*)*
        $($(whole_product!($whole_family $whole $whole_format $whole_x $whole_method $whole_inner);)*)*
        $($(queued_product!(
            $queued_tokens $queued_family $queued $queued_format $queued_x $queued_method $queued_inner
        );)*)*
        $(other!($job $other_family, $other(params: $params) [$($bound)?] =
            $($path)::+ $(::<$generic>)?(params $(, $argument)?));)*

        /// Every matrix product.
        pub const PRODUCTS: &[Product] = &[$($(Product {
            name: stringify!($name),
            skeleton: skeleton!($skeleton),
            target: target!($skeleton),
            format: formats::$format,
            x: Number::$x,
            method: Method::$method,
            tokens: $tokens,
            run: [$($run,)? 0][0],
        },)*)*];

        /// Every one of the experts' own products.
        pub const EXPERT_PRODUCTS: &[ExpertProduct] = &[$($(ExpertProduct {
            name: stringify!($expert),
            target: <$expert_card as Card>::TARGET,
            format: formats::$expert_format,
            x: Number::$expert_x,
            method: Method::$expert_method,
            tokens: $expert_tokens,
            run: $expert_run,
        },)*)*];

        /// Every kernel that takes a visit through its whole expert.
        pub const WHOLE_PRODUCTS: &[ExpertProduct] = &[$($(ExpertProduct {
            name: stringify!($whole),
            target: Target::SM_90A,
            format: formats::$whole_format,
            x: Number::$whole_x,
            method: Method::$whole_method,
            tokens: NARROW_EXPERT_TOKENS,
            run: $whole_run,
        },)*)*];

        /// Every queued product. They take any group.
        pub const QUEUED_PRODUCTS: &[ExpertProduct] = &[$($(ExpertProduct {
            name: stringify!($queued),
            target: Target::SM_90A,
            format: formats::$queued_format,
            x: Number::$queued_x,
            method: Method::$queued_method,
            tokens: $queued_tokens,
            run: 32,
        },)*)*];

        /// Every other kernel.
        pub const OTHERS: &[Other] = &[$(Other {
            name: stringify!($other),
            target: <$card as Card>::TARGET,
            job: Job::$job $(($detail))?,
        },)*];

        /// The kernel with this name, as the emulator calls it: with the address of its parameter struct.
        #[cfg(all(not(target_os = "cuda"), feature = "emulator"))]
        pub fn entry(name: &str) -> Option<unsafe fn(*const u8)> {
            match name {
                $($(stringify!($name) => Some($name),)*)*
                $($(stringify!($expert) => Some($expert),)*)*
                $($(stringify!($whole) => Some($whole),)*)*
                $($(stringify!($queued) => Some($queued),)*)*
                $(stringify!($other) => Some($other),)*
                _ => None,
            }
        }
    };
}

/// `a == b`, at compile time.
#[cfg(any(target_os = "cuda", feature = "emulator"))]
pub const fn same_text(a: &str, b: &str) -> bool {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let mut same = 0;
    while same < a.len() && same < b.len() && a[same] == b[same] {
        same += 1;
    }
    same == a.len() && same == b.len()
}
