//! The copy that can fail.

use lowbit_formats::cases::Case;
use proptest::prelude::*;

use crate::{seeded, specs};

proptest! {
    #![proptest_config(seeded(200))]
    #[test]
    fn try_clone_gives_equal_weights(spec in specs()) {
        let weights = &Case::generate(&spec).unwrap().weights[0];
        assert_eq!(&weights.try_clone().unwrap(), weights);
    }
}
