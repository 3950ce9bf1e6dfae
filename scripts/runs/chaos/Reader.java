// Writes the id, key and time of every record, as a consumer with default settings sees them: BOOTSTRAP FILE TOPIC...
import java.io.PrintWriter;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

class Reader {
    public static void main(String[] given) throws Exception {
        var text = new StringDeserializer();
        try (var consumer = new KafkaConsumer<>(Map.of("bootstrap.servers", given[0]), text, text);
             var out = new PrintWriter(given[1])) {
            var partitions = Arrays.stream(given).skip(2).flatMap(topic -> consumer.partitionsFor(topic).stream())
                .map(each -> new TopicPartition(each.topic(), each.partition())).toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(each -> consumer.position(each) < ends.get(each))) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    var id = new String(record.headers().lastHeader("id").value());
                    out.println(id + " " + Objects.toString(record.key(), "") + " " + record.timestamp());
                }
            }
        }
    }
}
