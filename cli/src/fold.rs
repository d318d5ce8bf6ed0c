//! Folds layers that repeat into one row, such as `layers.{3-60}.experts.{0-255}.down_proj`.

use std::collections::HashMap;
use std::hash::Hash;

use lowbit_formats::checkpoint::printable;

/// Layers that are alike. Its name stands for exactly those layers.
#[derive(Debug)]
pub struct Row<T> {
    /// Ready to print.
    pub name: String,
    pub count: usize,
    /// The place of its first layer among those given.
    pub first: usize,
    pub likeness: T,
}

/// What lies between two dots of a name.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Part<'a> {
    Word(&'a str),
    Numbers(Vec<u64>),
}

/// Joins the layers whose likeness is equal and whose names differ only in numbers. Rows keep their order.
pub fn fold<'a, T: Clone + Eq + Hash>(layers: impl IntoIterator<Item = (&'a str, T)>) -> Vec<Row<T>> {
    let split = |(first, (name, likeness)): (usize, (&'a str, T))| {
        (first, name.split('.').map(Part::parse).collect::<Vec<_>>(), likeness)
    };
    let mut rows: Vec<_> = layers.into_iter().enumerate().map(split).collect();
    // Joining along one number at a time, with all the others equal, keeps each row a full product.
    const MOST_NUMBERS: usize = 4;
    for from_last in 0..MOST_NUMBERS {
        let (mut joined, mut places) = (Vec::<(usize, Vec<Part>, T)>::new(), HashMap::new());
        for (first, mut parts, likeness) in rows {
            let mut numbered = (0..parts.len()).rev().filter(|&at| matches!(parts[at], Part::Numbers(_)));
            let Some(at) = numbered.nth(from_last) else {
                joined.push((first, parts, likeness));
                continue;
            };
            let own = std::mem::replace(&mut parts[at], Part::Numbers(Vec::new()));
            let place = *places.entry((parts, likeness)).or_insert_with_key(|(parts, likeness)| {
                joined.push((first, parts.clone(), likeness.clone()));
                joined.len() - 1
            });
            if let (Part::Numbers(all), Part::Numbers(own)) = (&mut joined[place].1[at], own) {
                all.extend(own);
            }
        }
        rows = joined;
    }
    let row = |(first, parts, likeness): (usize, Vec<Part>, T)| Row {
        count: parts.iter().map(Part::count).product(),
        name: parts.into_iter().map(Part::show).collect::<Vec<_>>().join("."),
        first,
        likeness,
    };
    rows.into_iter().map(row).collect()
}

impl<'a> Part<'a> {
    fn parse(text: &'a str) -> Self {
        // `07` and `+7` are words, since 7 would not name them.
        match text.parse::<u64>() {
            Ok(number) if number.to_string() == text => Self::Numbers(vec![number]),
            _ => Self::Word(text),
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Word(_) => 1,
            Self::Numbers(numbers) => numbers.len(),
        }
    }

    fn show(self) -> String {
        let mut numbers = match self {
            Self::Word(word) => return printable(word),
            Self::Numbers(numbers) => numbers,
        };
        numbers.sort_unstable();
        let run = |run: &[u64]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let runs = numbers.chunk_by(|a, b| b - a == 1).map(run).collect::<Vec<_>>().join(",");
        if numbers.len() == 1 { runs } else { format!("{{{runs}}}") }
    }
}

#[cfg(test)]
mod tests {
    use super::fold;

    fn folded(layers: &[(&str, u8)]) -> Vec<(String, usize)> {
        fold(layers.iter().copied()).into_iter().map(|row| (row.name, row.count)).collect()
    }

    #[test]
    fn only_layers_that_are_alike_share_a_row() {
        let layers =
            [("l.0.up", 4), ("l.1.up", 4), ("l.2.up", 8), ("l.3.up", 4), ("l.04.up", 4), ("head", 4)];
        let rows = [("l.{0-1,3}.up", 3), ("l.2.up", 1), ("l.04.up", 1), ("head", 1)];
        assert_eq!(folded(&layers), rows.map(|(name, count)| (name.to_owned(), count)));
    }

    #[test]
    fn a_row_names_no_layer_that_is_absent() {
        let layers = ["0.e.0", "0.e.1", "1.e.0", "1.e.1", "2.e.0"].map(|name| (name, 0));
        assert_eq!(folded(&layers), [("{0-1}.e.{0-1}".to_owned(), 4), ("2.e.0".to_owned(), 1)]);
    }
}
