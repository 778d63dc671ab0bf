//! One listing, fetched as many segments at once and put back in order.
//!
//! Each segment starts at a guessed key and follows the store's tokens. It ends when the last key of one of its pages is
//! on the first page of the next segment, or when the store says that the listing has ended. That overlap is the only
//! thing trusted, so no key is lost on a store that sorts in another order or ignores where it was asked to start.
//! Byte order is used only to decide what is worth trying. A repeated listing needs no guesses: it has landmarks, keys
//! that were a little less than a page apart the last time.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use feedfs_store::{Item, ListFrom, Page};

use super::split::Guesser;
use crate::Time;

const IN_FLIGHT: usize = 32;
const GUESSES_PER_PAGE: usize = 3;
/// Guessing stops while requests outnumber full pages by more than this.
const WASTE: f64 = 2.2;
const FREE_GUESSES: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub struct SegmentId(usize);

enum State {
    Ready(ListFrom),
    Asked,
    /// A page that reaches into the next segment, and waits for that one's first page.
    Arrived(Page, Time),
    Done,
}

struct Segment<T> {
    id: SegmentId,
    start: String,
    state: State,
    /// The sorted hashes of the keys on its first page, and the lowest of those keys.
    opening: Option<(Vec<u64>, String)>,
    output: VecDeque<T>,
}

pub struct Segments<T> {
    segments: VecDeque<Segment<T>>,
    hasher: RandomState,
    guesser: Guesser,
    landmarks: VecDeque<String>,
    /// The highest key that was seen or asked for.
    furthest: String,
    prefix_length: usize,
    may_split: bool,
    disordered: bool,
    created: usize,
    requests: usize,
    keys: usize,
    page_size: usize,
}

impl<T> Segments<T> {
    /// `landmarks` are in byte order.
    pub fn new(prefix: &str, may_split: bool, landmarks: Vec<String>) -> Self {
        Self {
            segments: [Segment::new(0, String::new(), ListFrom::Start)].into(),
            hasher: RandomState::new(),
            guesser: Guesser::default(),
            landmarks: landmarks.into(),
            furthest: String::new(),
            prefix_length: prefix.len(),
            may_split,
            disordered: false,
            created: 1,
            requests: 0,
            keys: 0,
            page_size: 1,
        }
    }

    /// Whether the store has shown that it does not list in byte order. Output may then repeat keys.
    pub fn is_disordered(&self) -> bool {
        self.disordered
    }

    pub fn is_done(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn has_request(&self) -> bool {
        self.count(|state| matches!(state, State::Asked)) < IN_FLIGHT
            && self.count(|state| matches!(state, State::Ready(_))) > 0
    }

    fn splits(&self) -> bool {
        self.may_split && !self.disordered
    }

    fn count(&self, wanted: fn(&State) -> bool) -> usize {
        self.segments.iter().filter(|segment| wanted(&segment.state)).count()
    }

    /// The request that the output will need soonest.
    pub fn request(&mut self) -> Option<(SegmentId, ListFrom)> {
        let at = self.segments.iter().position(|segment| matches!(segment.state, State::Ready(_)));
        let at = at.filter(|_| self.has_request())?;
        let State::Ready(from) = std::mem::replace(&mut self.segments[at].state, State::Asked) else { return None };
        self.requests += 1;
        if at + 1 == self.segments.len() && self.splits() {
            let passed = self.landmarks.iter().take_while(|landmark| **landmark <= self.furthest).count();
            self.landmarks.drain(..passed);
            if let Some(start) = self.landmarks.pop_front() {
                self.insert(at + 1, start);
            }
        }
        Some((self.segments[at].id, from))
    }

    fn insert(&mut self, at: usize, start: String) {
        self.reach(&start);
        self.segments.insert(at, Segment::new(self.created, start.clone(), ListFrom::After(start)));
        self.created += 1;
    }

    fn reach(&mut self, key: &str) {
        if key > self.furthest.as_str() {
            self.furthest = key.into();
        }
    }

    /// The store refused to start at a guessed key.
    pub fn refused(&mut self, id: SegmentId, absorb: &mut impl FnMut(Vec<Item>, Time) -> T) {
        self.may_split = false;
        self.arrived(id, Page::default(), Time::NEVER, absorb);
    }

    /// Takes a page that was asked for at `asked`. `absorb` gets each page's new keys as early as possible.
    pub fn arrived(&mut self, id: SegmentId, page: Page, asked: Time, absorb: &mut impl FnMut(Vec<Item>, Time) -> T) {
        let Some(at) = self.segments.iter().position(|segment| segment.id == id) else { return };
        page.items.last().into_iter().for_each(|last| self.reach(&last.key));
        let segment = &mut self.segments[at];
        self.page_size = self.page_size.max(page.items.len());
        self.disordered |= page.disordered;
        if let (None, Some(first)) = (&segment.opening, page.items.first()) {
            let mut hashes: Vec<_> = page.items.iter().map(|item| self.hasher.hash_one(&item.key)).collect();
            hashes.sort_unstable();
            self.disordered |= first.key < segment.start;
            segment.opening = Some((hashes, first.key.clone()));
        }
        segment.state = State::Arrived(page, asked);
        for at in (0..=at).rev() {
            self.advance(at, absorb);
        }
    }

    /// The next absorbed page in the store's order.
    pub fn output(&mut self) -> Option<T> {
        loop {
            let head = self.segments.front_mut()?;
            match head.output.pop_front() {
                None if matches!(head.state, State::Done) => self.segments.pop_front(),
                output => return output,
            };
        }
    }

    fn advance(&mut self, at: usize, absorb: &mut impl FnMut(Vec<Item>, Time) -> T) {
        if !matches!(self.segments[at].state, State::Arrived(..)) {
            return;
        }
        let State::Arrived(mut page, asked) = std::mem::replace(&mut self.segments[at].state, State::Done) else {
            return;
        };
        let mut joined = false;
        while let (Some(last), Some(next)) = (page.items.last(), self.segments.get(at + 1)) {
            let opens_with =
                |hashes: &[u64], item: &Item| hashes.binary_search(&self.hasher.hash_one(&item.key)).is_ok();
            match &next.opening {
                Some((hashes, _)) if opens_with(hashes, last) => {
                    page.items.retain(|item| !opens_with(hashes, item));
                    joined = true;
                    break;
                }
                Some((_, first)) if last.key < *first => break,
                None if last.key <= next.start => break,
                None if !matches!(next.state, State::Done) => {
                    self.segments[at].state = State::Arrived(page, asked);
                    return;
                }
                // This page went past the next segment without meeting it, so that one proves nothing.
                _ => self.segments.remove(at + 1),
            };
        }
        self.keys += page.items.len();
        match page.next.filter(|_| !joined) {
            Some(token) => {
                self.segments[at].state = State::Ready(ListFrom::Token(token));
                self.split(at, &page.items);
            }
            // A guess that found nothing stays, to mark where the keys end.
            None if joined || (self.segments[at].opening.is_none() && at > 0) => {}
            None => self.segments.truncate(at + 1),
        }
        if !page.items.is_empty() {
            self.segments[at].output.push_back(absorb(page.items, asked));
        }
    }

    fn split(&mut self, at: usize, items: &[Item]) {
        if !self.splits() {
            return;
        }
        let spent = self.requests + self.count(|state| matches!(state, State::Ready(_)));
        let earned = (WASTE * self.keys as f64 / self.page_size as f64) as usize + FREE_GUESSES;
        let idle = IN_FLIGHT.saturating_sub(self.count(|state| !matches!(state, State::Done)));
        let count = GUESSES_PER_PAGE.min(idle).min(earned.saturating_sub(spent));
        if count == 0 {
            return;
        }
        let keys: Vec<_> = items.iter().map(|item| item.key.as_str()).collect();
        self.guesser.learn(&keys);
        let bound = self.segments.get(at + 1).map(|next| next.start.as_str());
        for start in self.guesser.guesses(&keys, bound, self.prefix_length, count).into_iter().rev() {
            self.insert(at + 1, start);
        }
    }
}

impl<T> Segment<T> {
    fn new(id: usize, start: String, from: ListFrom) -> Self {
        Self { id: SegmentId(id), start, state: State::Ready(from), opening: None, output: VecDeque::new() }
    }
}
