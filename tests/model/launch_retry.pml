/* What ranks conclude from their votes in a recovery (src/group/mask_change.h), and which passes
 * their launches then select (kernels/elastic/gate.h).
 *
 * Launch 0 and every third after it is a dispatch, which completes only when all ranks have begun
 * it in that view. The others follow its route, and may complete on any ranks. The agreement is one
 * step here (see mask_agreement.pml), in which a rank may be masked. Each rank then publishes the
 * view, unless the next of CHANGE_COUNT changes comes first.
 *
 * Checked: in one view, all ranks run or all discard a launch, and they run it with the same epoch.
 * If all ranks fail in the same launch in their first change, none of them discards it.
 *
 * Faults: RETRIES_COMPLETED, NEVER_RETRIES, KEEPS_ALL_ROUTES and VOTE_OMITS_ROUTES. */

#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define IS_DISPATCH(launch) ((launch) % 3 == 0)
#define SLOT(rank) (view[rank] * LAUNCH_COUNT + launch_index[rank])
#define DISCARDED 255

mtype = { IDLE, RUNNING, FAILED, MASKED };

mtype state[RANK_COUNT] = IDLE;
byte launch_index[RANK_COUNT]; /* of the running, failed or next launch */
byte view[RANK_COUNT], epoch[RANK_COUNT], first_valid[RANK_COUNT], first_route[RANK_COUNT];
bool has_route[RANK_COUNT];

byte latest_view, agreed_first_valid, agreed_first_route;
byte must_run = DISCARDED;
/* By view and launch: 1 + its epoch or DISCARDED, and a bit for each rank that has begun it. */
byte decisions[(CHANGE_COUNT + 1) * LAUNCH_COUNT], begun_ranks[(CHANGE_COUNT + 1) * LAUNCH_COUNT];
byte unmasked_ranks = (1 << RANK_COUNT) - 1;

inline select_pass() {
    if
    :: launch_index[self] < first_valid[self] ||
       (!IS_DISPATCH(launch_index[self]) && !has_route[self]) -> decision = DISCARDED
    :: else -> epoch[self]++; decision = epoch[self]
    fi;
    assert(!decisions[SLOT(self)] || decisions[SLOT(self)] == decision);
    assert(decision != DISCARDED || view[self] != 1 || launch_index[self] != must_run);
    decisions[SLOT(self)] = decision;
    has_route[self] = has_route[self] && !IS_DISPATCH(launch_index[self]);
    if
    :: decision == DISCARDED -> launch_index[self]++; state[self] = IDLE
    :: else -> begun_ranks[SLOT(self)] = begun_ranks[SLOT(self)] | 1 << self; state[self] = RUNNING
    fi;
    decision = 0
}

proctype rank_process(byte self) {
    byte decision;
end:
    do
    :: d_step {
            (state[self] == IDLE || state[self] == FAILED) && view[self] == latest_view &&
            launch_index[self] < LAUNCH_COUNT -> select_pass()
        }
    :: d_step {
            state[self] == RUNNING &&
            (!IS_DISPATCH(launch_index[self]) || begun_ranks[SLOT(self)] == unmasked_ranks) ->
            has_route[self] = has_route[self] || IS_DISPATCH(launch_index[self]);
            launch_index[self]++;
            state[self] = IDLE
        }
    :: d_step {
            state[self] != MASKED && view[self] != latest_view ->
            has_route[self] = has_route[self] && first_route[self] == agreed_first_route;
            first_route[self] = agreed_first_route;
            first_valid[self] = agreed_first_valid;
            view[self] = latest_view;
            epoch[self] = 0
        }
    od
}

inline summarize_votes() {
    agreed_first_valid = 0;
    agreed_first_route = 0;
    first_incomplete = LAUNCH_COUNT;
    last_incomplete = 0;
    for (rank : 0 .. RANK_COUNT - 1) {
        if
        :: state[rank] != MASKED ->
            state[rank] = (state[rank] == RUNNING -> FAILED : state[rank]);
            first_incomplete = MIN(first_incomplete, launch_index[rank]);
            last_incomplete = MAX(last_incomplete, launch_index[rank]);
#ifdef NEVER_RETRIES
            agreed_first_valid = MAX(agreed_first_valid, launch_index[rank] + (state[rank] == FAILED));
#endif
            agreed_first_valid = MAX(agreed_first_valid, first_valid[rank]);
#ifdef VOTE_OMITS_ROUTES
            agreed_first_route = 0
#else
            agreed_first_route = MAX(agreed_first_route, first_route[rank])
#endif
        :: else
        fi
    }
#ifndef RETRIES_COMPLETED
    agreed_first_valid = MAX(agreed_first_valid, last_incomplete);
#endif
#ifndef KEEPS_ALL_ROUTES
    agreed_first_route =
        (first_incomplete < agreed_first_valid -> agreed_first_valid : agreed_first_route);
#endif
    must_run = (!latest_view && first_incomplete == last_incomplete -> first_incomplete : must_run);
    latest_view++;
    first_incomplete = 0;
    last_incomplete = 0
}

init {
    byte rank, first_incomplete, last_incomplete;
    atomic {
        for (rank : 0 .. RANK_COUNT - 1) {
            run rank_process(rank)
        }
    }
end:
    do
    :: atomic {
            latest_view < CHANGE_COUNT ->
            if
            :: state[0] = MASKED; unmasked_ranks = unmasked_ranks & ~1
            :: skip
            fi;
            summarize_votes()
        }
    od
}
