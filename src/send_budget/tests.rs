//! The send budget's rules, with no connection and a clock that the test moves.

use super::books::{SECOND, Tick};
use super::*;

const KIB: usize = 1 << 10;
const LIMIT: usize = 1024 * KIB;

/// Stands in for a connection, and keeps the commands that it gets.
#[derive(Default)]
struct Commands(Mutex<Vec<Command>>);

impl AccountOwner for Commands {
    fn handle_command(&self, command: Command) {
        lock(&self.0).push(command);
    }
}

struct Fixture {
    budget: SendBudget,
    account: Account,
    commands: Arc<Commands>,
}

impl Fixture {
    fn new(hard: Option<&Breaker>) -> Self {
        let budget = SendBudget::new(&Breaker::new(LIMIT), hard, LIMIT);
        let commands = Arc::new(Commands::default());
        let account = budget.open_account(Arc::downgrade(&commands) as _, Role::Listener);
        Self { budget, account, commands }
    }

    fn claim(&self, action: &'static str, bytes: usize) -> Room {
        self.account.claim(None, terms(action).want(bytes), true).unwrap()
    }

    fn hold(&self, bytes: usize) -> Result<Room, Trip> {
        self.account.hold(None, terms("a"), bytes)
    }

    /// Lets time pass, and returns the commands that the connection has got meanwhile.
    fn pass(&self, ticks: Tick) -> Vec<Command> {
        let mut clock = self.account.clock().unwrap();
        for _ in 0..ticks {
            clock.tick();
        }
        std::mem::take(&mut lock(&self.commands.0))
    }
}

fn terms(action: &'static str) -> SendTerms {
    let (admission, priority) = (Admission::Ordinary, Priority::Normal);
    SendTerms { action, name: NO_NAME, admission, priority, request_bytes: 0 }
}

fn is_granted(claim: &Room) -> bool {
    claim.poll(Waker::noop()).is_ready()
}

#[test]
fn the_claims_of_one_flow_are_granted_in_order_as_room_comes_free() {
    let fixture = Fixture::new(None);
    let [first, second, small] = [400 * KIB, 400 * KIB, KIB].map(|bytes| fixture.claim("a", bytes));
    assert_eq!([&first, &second, &small].map(is_granted), [true, false, false]);
    drop(first);
    assert_eq!([&second, &small].map(is_granted), [true, true]);
    drop((second, small));
    assert_eq!(fixture.budget.stats().used_bytes, 0);
}

#[test]
fn a_flow_that_holds_nothing_gets_its_floor_while_another_waits() {
    let fixture = Fixture::new(None);
    let _held = fixture.claim("a", 600 * KIB);
    let claims = ["a", "b", "b"].map(|action| fixture.claim(action, 100 * KIB));
    assert_eq!(claims.each_ref().map(is_granted), [false, true, false]);
}

#[test]
fn a_claim_that_stands_still_for_a_second_stops_keeping_others_waiting() {
    let fixture = Fixture::new(None);
    let [_idle, waiting] = [(); 2].map(|()| fixture.claim("a", 400 * KIB));
    fixture.pass(SECOND - 1);
    assert!(!is_granted(&waiting));
    fixture.pass(1);
    assert!(is_granted(&waiting));
}

#[test]
fn only_a_hard_budget_refuses_a_large_answer_and_it_still_takes_a_small_one() {
    let soft = Fixture::new(None);
    let _held = [(); 2].map(|()| soft.hold(800 * KIB).unwrap());

    let breaker = Breaker::new(LIMIT);
    let hard = Fixture::new(Some(&breaker));
    let large = hard.hold(800 * KIB).unwrap();
    assert!(hard.hold(800 * KIB).unwrap_err().is_temporary());
    let small = hard.hold(KIB).unwrap();
    assert_eq!(breaker.used(), 801 * KIB);
    drop((large, small));
    assert_eq!(breaker.used(), 0);
}

#[test]
fn an_answer_without_credit_is_dropped_only_after_its_peer_has_answered_a_ping() {
    let fixture = Fixture::new(Some(&Breaker::new(LIMIT)));
    let unread = fixture.hold(600 * KIB).unwrap();
    unread.block(7, Need::Written);
    let _waiting = fixture.claim("b", 600 * KIB);

    let commands = fixture.pass(2 * SECOND);
    assert!(commands.iter().all(|command| matches!(command, Command::Ping(_))));
    let Some(&Command::Ping(token)) = commands.first() else { panic!("no PING was sent") };
    fixture.account.set_peer(PeerReading { has_stopped_reading: false, answered_ping: token });
    assert!(matches!(fixture.pass(SECOND)[..], [Command::DropAnswer { call: 7, .. }, ..]));
}

#[test]
fn an_estimate_rises_at_once_and_falls_by_an_eighth_with_each_shorter_answer() {
    let estimate = Estimate::new(0, false);
    estimate.learn(SMALL_ANSWER_BYTES);
    assert_eq!(estimate.get(), None);
    estimate.learn(80 * KIB);
    assert_eq!(estimate.get(), Some(80 * KIB));
    estimate.learn(1);
    assert_eq!(estimate.get(), Some(70 * KIB));
}
