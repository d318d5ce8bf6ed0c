//! Loads a block's experts, one at a time, into a group for each form that they have.

use lowbit_formats::moe::{Expert, MoeWeights};
use lowbit_kernels::params::{Ending, Slots};

use super::stack::{Filling, Form, PackedMatrix, Stack};
use crate::backend::choice::Choice;
use crate::backend::interface::Tiled;
use crate::backend::packed_layer::PackedLayer;
use crate::backend::planners::Planners;
use crate::error::{Error, Result};
use crate::gpu::Allocation;

/// Experts whose products can share launches.
pub struct Group {
    pub slots: Slots,
    /// Whether it is the shared expert alone, whose rows are the first M.
    is_only_shared: bool,
    /// Up and gate together, or else gate and then up; and last, down.
    stacks: Vec<Stack>,
}

impl Group {
    /// Its products, in the order that they run.
    pub fn products(&self) -> impl Iterator<Item = (&Stack, Ending)> {
        let endings: &[Ending] = if self.is_fused() {
            &[Ending::Gated, Ending::Plain]
        } else {
            &[Ending::Gate, Ending::Up, Ending::Plain]
        };
        self.stacks.iter().zip(endings.iter().copied())
    }

    pub fn is_fused(&self) -> bool {
        self.stacks.len() == 2
    }

    /// Up and gate together, or else gate.
    pub fn first(&self) -> &Stack {
        &self.stacks[0]
    }

    pub fn down(&self) -> &Stack {
        &self.stacks[self.stacks.len() - 1]
    }

    /// Whether one launch of the queued product can run both products, given whether one kernel takes them.
    pub fn shares_a_launch(&self, has_one_kernel: bool) -> bool {
        let (first, down) = (self.first(), self.down());
        let needs_no_prologue = down.takes_halves_as_they_are() || down.quantizes_by_blocks();
        has_one_kernel && needs_no_prologue && first.packed().record == down.packed().record
    }

    /// I.
    pub fn width(&self) -> u32 {
        self.stacks[0].weights.n
    }

    /// Of a call's tokens and visits, the count that all its rows lie within.
    pub fn most_rows(&self, m: u32, visits: u32) -> u32 {
        if self.is_only_shared { m } else { visits }
    }
}

pub struct DeviceExperts {
    pub groups: Vec<Group>,
    /// The slot of each routed expert, unless they are in order.
    pub slots: Allocation,
}

impl DeviceExperts {
    pub fn new<B: Tiled<Choice: Into<Choice>>>(planners: &Planners<B>, block: &MoeWeights) -> Result<Self> {
        let loader = Loader { planners, block, shared: usize::from(block.shared_expert().is_some()) };
        let members = loader.shared + block.held_experts().len();
        let forms = |count: usize| {
            (0..count).map(|member| Ok(forms_of(&loader.pack(member)?))).collect::<Result<Vec<_>>>()
        };
        // A stack's size has to be known before it is filled. Routed experts nearly always have one form, and only if
        // they do not are they all read twice.
        let mut likely = forms(loader.shared + 1)?;
        likely.resize(members, likely[loader.shared].clone());
        match loader.load(&likely)? {
            Some(experts) => Ok(experts),
            None => loader.load(&forms(members)?)?.ok_or_else(|| {
                Error::Invalid("an expert's weights changed while the block was being loaded".into())
            }),
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.groups.iter().flat_map(|group| &group.stacks)
    }

    pub fn bytes(&self) -> usize {
        self.slots.bytes() + self.stacks().map(Stack::bytes).sum::<usize>()
    }
}

fn forms_of(matrices: &[PackedMatrix]) -> Vec<Form> {
    matrices.iter().map(PackedMatrix::form).collect()
}

/// A block's members are any shared expert, and then those that it holds.
struct Loader<'a, B: Tiled> {
    planners: &'a Planners<B>,
    block: &'a MoeWeights<'a>,
    shared: usize,
}

impl<B: Tiled<Choice: Into<Choice>>> Loader<'_, B> {
    fn pack(&self, member: usize) -> Result<Vec<PackedMatrix>> {
        match self.block.shared_expert().filter(|_| member == 0) {
            Some(shared) => self.pack_expert(shared.expert()),
            None => {
                self.pack_expert(&*self.block.expert(self.block.held_experts().start + member - self.shared)?)
            }
        }
    }

    fn pack_expert(&self, expert: &Expert) -> Result<Vec<PackedMatrix>> {
        let all @ [gate, up, down] = [expert.gate(), expert.up(), expert.down()];
        all.iter().try_for_each(|weights| PackedLayer::<B>::check_takes(self.planners.gpu(), weights))?;
        if up.check_gate(gate).is_ok() && up.format() == gate.format() {
            Ok(vec![PackedMatrix::new(up, Some(gate))?, PackedMatrix::new(down, None)?])
        } else {
            all.iter().map(|weights| PackedMatrix::new(weights, None)).collect()
        }
    }

    /// `None` if a member turns out not to have the forms that are given for it.
    fn load(&self, forms: &[Vec<Form>]) -> Result<Option<DeviceExperts>> {
        let first_alike = |member: usize| forms.iter().position(|other| *other == forms[member]);
        let mut by_slot = Vec::from_iter(0..forms.len());
        by_slot.sort_by_cached_key(|&member| first_alike(member));

        let (mut groups, mut first) = (Vec::new(), 0);
        for members in by_slot.chunk_by(|&a, &b| forms[a] == forms[b]) {
            let slots = Slots { first, count: members.len() as u32 };
            let Some(stacks) = self.load_stacks(members, &forms[members[0]])? else { return Ok(None) };
            groups.push(Group { slots, is_only_shared: self.shared == 1 && members == [0], stacks });
            first += slots.count;
        }
        let mut slots = vec![0u32; forms.len()];
        by_slot.iter().zip(0..).for_each(|(&member, slot)| slots[member] = slot);
        let table = if by_slot.is_sorted() { &[] } else { &slots[self.shared..] };
        Ok(Some(DeviceExperts { groups, slots: self.planners.gpu().upload_immutable(table)? }))
    }

    fn load_stacks(&self, members: &[usize], forms: &[Form]) -> Result<Option<Vec<Stack>>> {
        let mut stacks = Vec::from_iter(forms.iter().map(|&form| Filling::new(form, members.len() as u32)));
        for &member in members {
            let matrices = self.pack(member)?;
            if forms_of(&matrices) != forms {
                return Ok(None);
            }
            stacks
                .iter_mut()
                .zip(&matrices)
                .try_for_each(|(stack, matrix)| stack.push(self.planners.gpu(), matrix))?;
        }
        stacks.into_iter().map(|stack| stack.finish(self.planners.gpu())).collect::<Result<_>>().map(Some)
    }
}
