//! What tuning files know a kernel's PTX by.

use sha2::{Digest, Sha256};

/// Lines of `HASH FINGERPRINT NAME`, for texts that tuning files already know by another value than their hash: that
/// of an xz file of the text alone. Never add a line. One may go once its kernel has changed.
const INHERITED: &str = include_str!("../data/inherited-fingerprints.txt");

/// It depends on the text alone, so neither the compressor nor the rest of the family can change it.
pub fn of(text: &str) -> String {
    let hash = format!("{:.16x}", Sha256::digest(text));
    let inherited = INHERITED.lines().find_map(|line| line.strip_prefix(&hash)?.split_whitespace().next());
    inherited.map_or(hash, str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;

    use lzma_rust2::XzReader;

    use super::*;

    #[test]
    fn a_text_keeps_its_inherited_fingerprint_until_it_changes() {
        let file = &include_bytes!("../data/read_limit.xz")[..];
        let text = read_to_string(XzReader::new(file, false)).unwrap();
        assert_eq!(of(&text), format!("{:.16x}", Sha256::digest(file)));
        assert_ne!(of(&text.replacen("%r1", "%r2", 1)), of(&text));
    }

    #[test]
    fn any_other_text_goes_by_the_start_of_its_sha256() {
        assert_eq!(of("abc"), "ba7816bf8f01cfea");
    }
}
