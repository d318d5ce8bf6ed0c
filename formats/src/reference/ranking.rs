//! Which experts a router may choose, when each one's rank is known only within bounds.

use crate::moe::Selection;

/// The bounds of a rank, and the number of its expert or group.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rank {
    pub number: usize,
    pub low: f64,
    pub high: f64,
}

impl Rank {
    /// Whether every correct router puts it first. Bounds that are the same to the last bit come from the same
    /// arithmetic on the same numbers, which ties on any device.
    fn surely_beats(&self, other: &Self) -> bool {
        let ties = self.low == other.low && self.high == other.high;
        self.low > other.high || (ties && self.number < other.number)
    }
}

/// Whether a candidate is among the best few.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Fate {
    Taken,
    Open,
    Left,
}

fn fates(candidates: &[Rank], places: usize) -> Vec<Fate> {
    let fate = |own: &Rank| {
        let above: usize = candidates.iter().map(|other| usize::from(other.surely_beats(own))).sum();
        let below: usize = candidates.iter().map(|other| usize::from(own.surely_beats(other))).sum();
        match (above >= places, below >= candidates.len() - places) {
            (true, _) => Fate::Left,
            (false, true) => Fate::Taken,
            (false, false) => Fate::Open,
        }
    };
    candidates.iter().map(fate).collect()
}

/// One token's experts, ranked.
#[derive(Debug, Clone)]
pub(super) struct Ranking {
    experts: Vec<Rank>,
    groups: Vec<Fate>,
    kept_groups: usize,
    top_k: usize,
}

impl Ranking {
    pub fn new(experts: Vec<Rank>, selection: &Selection) -> Self {
        let two_largest = |group: &[Rank], end: fn(&Rank) -> f64| {
            let mut ends: Vec<f64> = group.iter().map(end).collect();
            ends.sort_by(f64::total_cmp);
            ends.iter().rev().take(2).sum()
        };
        let group_rank = |(number, group): (usize, &[Rank])| Rank {
            number,
            low: two_largest(group, |rank| rank.low),
            high: two_largest(group, |rank| rank.high),
        };
        let groups =
            Vec::from_iter(experts.chunks(experts.len() / selection.groups).enumerate().map(group_rank));
        let &Selection { kept_groups, top_k, .. } = selection;
        let groups = if kept_groups < groups.len() {
            fates(&groups, kept_groups)
        } else {
            vec![Fate::Taken; kept_groups]
        };
        Self { experts, groups, kept_groups, top_k }
    }

    fn group_of(&self, expert: usize) -> usize {
        expert / (self.experts.len() / self.groups.len())
    }

    /// The experts that every correct router chooses, in rising order. `None` if rounding may decide.
    pub fn only_choice(&self) -> Option<Vec<usize>> {
        if self.groups.contains(&Fate::Open) {
            return None;
        }
        let mut candidates = self.experts.clone();
        candidates.retain(|rank| self.groups[self.group_of(rank.number)] == Fate::Taken);
        let fates = fates(&candidates, self.top_k);
        let taken = candidates.iter().zip(&fates).filter(|(_, fate)| **fate == Fate::Taken);
        (!fates.contains(&Fate::Open)).then(|| taken.map(|(rank, _)| rank.number).collect())
    }

    /// Why no correct router would choose these distinct experts, if none would.
    pub fn objection(&self, chosen: &[usize]) -> Option<String> {
        let mut in_play = Vec::from_iter(self.groups.iter().map(|&fate| fate == Fate::Taken));
        for &expert in chosen {
            let group = self.group_of(expert);
            if self.groups[group] == Fate::Left {
                return Some(format!("expert {expert} is in group {group}, which is not among the best"));
            }
            in_play[group] = true;
        }
        if in_play.iter().map(|&is_in| usize::from(is_in)).sum::<usize>() > self.kept_groups {
            return Some(format!("they need more than the {} groups that are kept", self.kept_groups));
        }
        let is_rival = |rank: &&Rank| in_play[self.group_of(rank.number)] && !chosen.contains(&rank.number);
        self.experts.iter().filter(is_rival).find_map(|rival| {
            let beaten = chosen.iter().find(|&&expert| rival.surely_beats(&self.experts[expert]))?;
            Some(format!("expert {} comes before expert {beaten}", rival.number))
        })
    }
}
