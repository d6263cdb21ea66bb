/* Generates the traffic of a connection that NCCL shares among ranks. Each tag is a rank that sends
 * independently, and each receive is a group with buffers for a subset of the tags. */
#include "fixture.h"

enum { TAG_COUNT = 3, QUEUE_DEPTH = 8 };

struct exchange {
    struct endpoint_pair *pair;
    int messages_per_tag;
    size_t max_message_bytes;
    unsigned random_state;
    struct flow {
        int filled_count, started_count, completed_count, posted_receive_count;
        void *requests[QUEUE_DEPTH];
    } flows[TAG_COUNT];
    int posted_group_count, completed_group_count;
    struct receive_group {
        void *request;
        int buffer_count, tags[TAG_COUNT], sequence_numbers[TAG_COUNT];
        void *data[TAG_COUNT];
    } groups[QUEUE_DEPTH];
};

static unsigned get_message_seed(int tag, int sequence_number) {
    return sequence_number * TAG_COUNT + tag;
}

/* Half of the messages are below or near the eager threshold. */
static size_t get_message_bytes(const struct exchange *exchange, int tag, int sequence_number) {
    unsigned state = get_message_seed(tag, sequence_number), size_class = rand_r(&state) % 8;
    return !size_class ? 0
                       : rand_r(&state) % (size_class < 4 ? 1100 : exchange->max_message_bytes + 1);
}

static size_t get_message_offset(const struct exchange *exchange, int tag, int sequence_number) {
    return (size_t)(tag * QUEUE_DEPTH + sequence_number % QUEUE_DEPTH) *
           exchange->max_message_bytes;
}

static void progress_sender(struct exchange *exchange, int tag) {
    struct flow *flow = &exchange->flows[tag];
    struct test_endpoint *endpoint = &exchange->pair->sender;
    if (flow->started_count <
        MIN(exchange->messages_per_tag, flow->completed_count + QUEUE_DEPTH)) {
        size_t offset = get_message_offset(exchange, tag, flow->started_count);
        size_t bytes = get_message_bytes(exchange, tag, flow->started_count);
        if (flow->filled_count == flow->started_count)
            fill_pattern(endpoint->memory + offset, bytes,
                         get_message_seed(tag, flow->filled_count++));
        void *request = flow->requests[flow->started_count % QUEUE_DEPTH] =
            try_send(endpoint, offset, bytes, tag);
        flow->started_count += request != nullptr;
    }
    if (flow->completed_count < flow->started_count)
        flow->completed_count +=
            test_request(&flow->requests[flow->completed_count % QUEUE_DEPTH], nullptr);
}

static void post_receive_group(struct exchange *exchange) {
    struct test_endpoint *endpoint = &exchange->pair->receiver;
    struct receive_group *group = &exchange->groups[exchange->posted_group_count % QUEUE_DEPTH];
    size_t sizes[TAG_COUNT];
    void *regions[TAG_COUNT];
    int first_tag = rand_r(&exchange->random_state),
        max_buffer_count = 1 + rand_r(&exchange->random_state) % TAG_COUNT;
    group->buffer_count = 0;
    for (int i = 0; i < max_buffer_count; i++) {
        int tag = (first_tag % TAG_COUNT + i) % TAG_COUNT,
            sequence_number = exchange->flows[tag].posted_receive_count;
        if (sequence_number == exchange->messages_per_tag) continue;
        sizes[group->buffer_count] = exchange->max_message_bytes;
        regions[group->buffer_count] = endpoint->region;
        group->tags[group->buffer_count] = tag;
        group->sequence_numbers[group->buffer_count] = sequence_number;
        group->data[group->buffer_count++] =
            endpoint->memory + get_message_offset(exchange, tag, sequence_number);
    }
    if (!group->buffer_count) return;
    CHECK_OK(plugin_receive(&net_plugin, endpoint->connection, group->buffer_count, group->data,
                            sizes, group->tags, regions, &group->request));
    if (!group->request) return;
    for (int i = 0; i < group->buffer_count; i++)
        exchange->flows[group->tags[i]].posted_receive_count++;
    exchange->posted_group_count++;
}

/* Returns the number of messages received. */
static int test_receive_group(struct exchange *exchange) {
    struct receive_group *group = &exchange->groups[exchange->completed_group_count % QUEUE_DEPTH];
    int sizes[TAG_COUNT];
    if (!group->request || !test_request(&group->request, sizes)) return 0;
    for (int i = 0; i < group->buffer_count; i++) {
        CHECK((size_t)sizes[i] ==
              get_message_bytes(exchange, group->tags[i], group->sequence_numbers[i]));
        CHECK(has_pattern(group->data[i], sizes[i],
                          get_message_seed(group->tags[i], group->sequence_numbers[i])));
    }
    exchange->completed_group_count++;
    return group->buffer_count;
}

void exchange_random_messages(struct endpoint_pair *pair, int messages_per_tag) {
    struct exchange exchange = {.pair = pair,
                                .messages_per_tag = messages_per_tag,
                                .max_message_bytes = pair->sender.bytes / TAG_COUNT / QUEUE_DEPTH,
                                .random_state = 7};
    cr_assert_geq(exchange.max_message_bytes, 1100);
    int received_count = 0, sent_count = 0;
    POLL_UNTIL(received_count == TAG_COUNT * messages_per_tag && sent_count == received_count) {
        /* Repeat one action (send on a tag, test a receive, post a receive) a few times. */
        int action = rand_r(&exchange.random_state) % (TAG_COUNT + 2);
        for (int step_count = 1 + rand_r(&exchange.random_state) % 24; step_count; step_count--) {
            if (action < TAG_COUNT)
                progress_sender(&exchange, action);
            else if (action == TAG_COUNT)
                received_count += test_receive_group(&exchange);
            else if (exchange.posted_group_count < exchange.completed_group_count + QUEUE_DEPTH)
                post_receive_group(&exchange);
        }
        sent_count = 0;
        for (int tag = 0; tag < TAG_COUNT; tag++) sent_count += exchange.flows[tag].completed_count;
    }
    cr_assert_str_empty(get_warning_log());
}
