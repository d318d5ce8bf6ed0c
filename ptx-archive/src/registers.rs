//! Recodes the numbers of registers and labels, without loss, so that repeated code becomes repeated text.
//!
//! The compiler numbers them upwards through a kernel, so two copies of a loop differ in every line, and a
//! compressor finds little to share. Here `%r812` becomes a [`MARK`], `%r`, and one of:
//!
//! - for a first use, a signed step from the last `%r` that was new, such as `+1`;
//! - otherwise how many other `%r` have been used since it was, such as `0` (move-to-front coding).

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::Result;

use crate::invalid;

/// The driver takes PTX as a C string, so none has this.
const MARK: char = '\0';

/// The numbers that have followed one prefix, such as `%r` or `$L`.
#[derive(Default)]
struct History {
    /// Each once, with the last used at the end.
    by_last_use: Vec<u32>,
    newest: u32,
}

impl History {
    fn add(&mut self, number: u32) -> u32 {
        self.by_last_use.push(number);
        self.newest = number;
        number
    }

    fn reuse(&mut self, age: usize) -> Option<u32> {
        let number = self.by_last_use.remove(self.by_last_use.len().checked_sub(age)?.checked_sub(1)?);
        self.by_last_use.push(number);
        Some(number)
    }

    #[cfg(feature = "pack")]
    fn code_of(&mut self, number: u32) -> String {
        if let Some(age) = self.by_last_use.iter().rev().position(|&used| used == number) {
            self.reuse(age);
            return age.to_string();
        }
        let step = i64::from(number) - i64::from(self.newest);
        self.add(number);
        format!("{step:+}")
    }

    fn number_of(&mut self, code: &str) -> Option<u32> {
        if code.starts_with(['+', '-']) {
            let number = i64::from(self.newest).checked_add(code.parse().ok()?)?;
            Some(self.add(number.try_into().ok()?))
        } else {
            self.reuse(code.parse().ok()?)
        }
    }
}

#[cfg(feature = "pack")]
pub fn recode(text: &str) -> Result<String> {
    if text.contains(MARK) {
        return Err(invalid("PTX cannot hold a NUL"));
    }
    let mut histories = BTreeMap::<&str, History>::new();
    let (mut recoded, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(['%', '$']) {
        let (prefix, rest) = split_run(&text[start..], u8::is_ascii_alphabetic);
        let digits = &rest[..rest.bytes().take_while(u8::is_ascii_digit).count()];
        // Digits that would not print back the same, such as 007, stay as they are.
        if let Some(number) = digits.parse::<u32>().ok().filter(|number| number.to_string() == digits) {
            let code = histories.entry(prefix).or_default().code_of(number);
            recoded += &format!("{}{MARK}{prefix}{code}", &text[copied..start]);
            copied = start + prefix.len() + digits.len();
        }
    }
    Ok(recoded + &text[copied..])
}

pub fn restore(recoded: &str) -> Result<String> {
    let mut histories = BTreeMap::<&str, History>::new();
    let mut pieces = recoded.split(MARK);
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (prefix, rest) = split_run(piece, u8::is_ascii_alphabetic);
        let (code, rest) = split_run(rest, u8::is_ascii_digit);
        let number = histories.entry(prefix).or_default().number_of(code);
        let number = number.ok_or_else(|| invalid(format!("{code:?} stands for no register")))?;
        write!(text, "{prefix}{number}{rest}").expect("a string takes any text");
    }
    Ok(text)
}

/// Splits after the first character and the run that follows it.
fn split_run(text: &str, is_in_run: impl Fn(&u8) -> bool) -> (&str, &str) {
    let first = text.chars().next().map_or(0, char::len_utf8);
    text.split_at(first + text[first..].bytes().take_while(is_in_run).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Committed archives are in this code.
    #[test]
    fn a_code_is_a_step_or_an_age_among_its_own_prefix() {
        let recoded = "add \0%r+7, \0%rd+7, \0%r-2; mov \0%r1, \0%r0, \0%r+1; bra \0$L+3;";
        assert_eq!(restore(recoded).unwrap(), "add %r7, %rd7, %r5; mov %r7, %r7, %r6; bra $L3;");
    }

    #[test]
    fn a_code_that_stands_for_nothing_is_refused() {
        let huge = ["\0%r+4294967296", "\0%r+1\0%r+9223372036854775807", "\0%r+1\0%r18446744073709551615"];
        for recoded in ["\0", "\0%r", "\0%r+", "\0%r0", "\0%r-1", "\0%r+1\0%r1", "\0éé"].iter().chain(&huge)
        {
            let error = restore(recoded).unwrap_err().to_string();
            assert!(error.ends_with("stands for no register"), "{recoded:?}: {error}");
        }
    }
}
