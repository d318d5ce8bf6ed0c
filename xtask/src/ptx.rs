//! Splits a PTX module into one small, reproducible module for each entry.

use anyhow::{Context, Result, ensure};

/// A kernel, with a whole module that defines nothing else.
#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub text: String,
}

/// A top-level variable, function or entry.
struct Item {
    name: String,
    text: String,
}

pub fn split(module: &str) -> Result<Vec<Entry>> {
    let (header, mut items) = parse(module)?;
    items.iter_mut().try_for_each(align_dynamic_shared_memory)?;
    let entries = items.iter().filter(|item| item.has(".entry"));
    let entries: Vec<Entry> = entries.map(|entry| extract(&header, &items, entry)).collect();
    ensure!(!entries.is_empty(), "it defines no kernel; is the entry gated on this feature?");
    Ok(entries)
}

/// Swizzled tiles are addressed as if dynamic shared memory began at a multiple of 1024, so it must be declared so.
/// The NVVM back end drops an external static's alignment.
fn align_dynamic_shared_memory(item: &mut Item) -> Result<()> {
    if let Some(rest) = item.text.trim_start().strip_prefix(".extern .shared ") {
        let after_alignment = rest.strip_prefix(".align ").and_then(|rest| rest.split_once(' '));
        let (_, rest) = after_alignment.with_context(|| format!("cannot align `{}`", item.text.trim()))?;
        item.text = format!(".extern .shared .align 1024 {rest}");
    }
    Ok(())
}

fn extract(header: &str, items: &[Item], entry: &Item) -> Entry {
    let mut needed = vec![entry.name.as_str()];
    let mut next = 0;
    while let Some(&name) = needed.get(next) {
        for word in items.iter().filter(|item| item.name == name).flat_map(|item| words(&item.text)) {
            if !needed.contains(&word) && items.iter().any(|item| item.name == word) {
                needed.push(word);
            }
        }
        next += 1;
    }
    // A mangled name holds a hash, and a label holds its function's position in the whole module.
    // The driver supplies an external function, so that keeps its name.
    let is_external = |name| items.iter().any(|i| i.name == name && i.has(".extern") && i.has(".func"));
    let renamed: Vec<&str> = needed[1..].iter().copied().filter(|&name| !is_external(name)).collect();
    let rename = |word: &str| {
        let (owner, parameter) = word.split_at(word.rfind("_param_").unwrap_or(word.len()));
        if let Some(index) = renamed.iter().position(|&name| name == owner) {
            format!("symbol{index}{parameter}")
        } else if let Some((_, block)) = word.strip_prefix("$L__BB").and_then(|rest| rest.split_once('_')) {
            format!("$L{block}")
        } else if word.starts_with("__local_depot") {
            "__local_depot".to_owned()
        } else {
            word.to_owned()
        }
    };
    let mut text = header.to_owned();
    for item in items.iter().filter(|item| needed.contains(&item.name.as_str())) {
        for piece in item.text.split_inclusive(|c| !is_word_character(c)) {
            let word = piece.trim_end_matches(|c| !is_word_character(c));
            text += &rename(word);
            text += &piece[word.len()..];
        }
    }
    Entry { name: entry.name.clone(), text }
}

/// Returns the header and the items, without comments, blank lines or runs of spaces.
fn parse(module: &str) -> Result<(String, Vec<Item>)> {
    let (mut header, mut items) = (String::new(), Vec::new());
    let (mut text, mut depth) = (String::new(), 0);
    for line in module.lines() {
        let code = line.split_once("//").map_or(line, |(code, _)| code);
        let code = code.trim_end_matches('\0').split_whitespace().collect::<Vec<_>>().join(" ");
        if [".version ", ".target ", ".address_size "].iter().any(|directive| code.starts_with(directive)) {
            header += &(code + "\n");
        } else if !code.is_empty() {
            depth += code.matches('{').count() as isize - code.matches('}').count() as isize;
            text += &code;
            text.push('\n');
            if depth == 0 && code.ends_with([';', '}']) {
                items.push(Item::new(std::mem::take(&mut text))?);
            }
        }
    }
    ensure!(text.is_empty(), "braces do not pair up after {:?}", text.lines().next().unwrap_or_default());
    Ok((header, items))
}

impl Item {
    fn new(text: String) -> Result<Self> {
        // A function's result comes before its name: `.func (.param .b32 result) name(...)`.
        let named = match text.split_once(".func (") {
            Some((_, rest)) => rest.split_once(')').map_or(rest, |(_, named)| named),
            None => &text,
        };
        let declarator = named.split(['(', '[', '=', ';', '{']).next().unwrap_or_default();
        let name = words(declarator).last().with_context(|| format!("{text:?} declares no name"))?;
        Ok(Self { name: name.to_owned(), text })
    }

    /// Whether the declaration carries this directive.
    fn has(&self, directive: &str) -> bool {
        self.text.split_whitespace().take_while(|word| word.starts_with('.')).any(|word| word == directive)
    }
}

/// The dot and the percent sign keep opcodes and registers from being taken for symbols.
fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%' | '.')
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_word_character(c)).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = ".version 8.4\n.target sm_90a\n.address_size 64\n";
    const MODULE: &str = "
        // .globl first
        .extern .shared .align 16 .b8 _Zshared[];
        .global .align 4 .b8 _ZN5table17h01E[2] = {1, 2};
        .func  (.param .b32 func_retval0) _ZN6helper17h02E(
            .param .b32 _ZN6helper17h02E_param_0
        )
        {
            ld.global.u8 %r1, [_ZN5table17h01E+1];
        }
        .visible .entry first()
        {
            call.uni (retval0), _ZN6helper17h02E, (param0);
        }

        .visible .entry second(
            .param .u64 second_param_0
        )
        .maxntid 384, 1, 1
        {
            mov.u64 \t%rd1, _Zshared;  // a } in a comment
        $L__BB2_7:
            { .reg .pred p; @p bra $L__BB2_7; }
        }";

    #[test]
    fn an_entry_gets_what_it_needs_under_names_that_do_not_depend_on_its_neighbours() {
        let entries = split(&format!("{HEADER}{MODULE}")).unwrap();
        assert_eq!(entries.iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["first", "second"]);
        let first = ".global .align 4 .b8 symbol1[2] = {1, 2};\n\
            .func (.param .b32 func_retval0) symbol0(\n.param .b32 symbol0_param_0\n)\n\
            {\nld.global.u8 %r1, [symbol1+1];\n}\n\
            .visible .entry first()\n{\ncall.uni (retval0), symbol0, (param0);\n}\n";
        assert_eq!(entries[0].text, format!("{HEADER}{first}"));
        let second = ".extern .shared .align 1024 .b8 symbol0[];\n\
            .visible .entry second(\n.param .u64 second_param_0\n)\n.maxntid 384, 1, 1\n\
            {\nmov.u64 %rd1, symbol0;\n$L7:\n{ .reg .pred p; @p bra $L7; }\n}\n";
        assert_eq!(entries[1].text, format!("{HEADER}{second}"));
    }

    #[test]
    fn a_module_with_no_entry_or_an_open_brace_is_an_error() {
        assert!(split(HEADER).unwrap_err().to_string().contains("no kernel"));
        let error = split(&format!("{HEADER}.visible .entry open()\n{{\n{{ ret;\n}}\n")).unwrap_err();
        assert!(error.to_string().contains("open()"), "{error}");
    }
}
